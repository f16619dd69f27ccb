"""Small charts, as SVG data addresses for a page that works offline."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_INK, _FAINT = "#1f5fa8", "#888888"


def _chart(x_label: str, y_label: str, draw: Callable[[Axes], object]) -> str:
    figure = Figure(figsize=(4.6, 3.2), layout="constrained")
    axes = figure.subplots()
    draw(axes)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def curve(points: Sequence[Sequence[float]], y_label: str, start: float | None = None) -> str:
    def draw(axes: Axes) -> None:
        axes.plot(
            [x for x, _ in points],
            [y for _, y in points],
            "o-" if len(points) < 20 else "-",
            color=_INK,
        )
        if start is not None:
            axes.axhline(start, color=_FAINT, linestyle="--", label="starting model")
            axes.legend(frameon=False)

    return _chart("Step", y_label, draw)


def froc(curves: Mapping[str, Sequence[Mapping[str, float]]]) -> str:
    def draw(axes: Axes) -> None:
        lines = [
            axes.plot(
                [p["fp_per_mm2"] for p in curve], [p["recall"] for p in curve], "o-", markersize=3
            )[0]
            for curve in curves.values()
        ]
        if len(curves) > 1:
            for text in axes.legend(lines, list(curves), frameon=False).get_texts():
                text.set_parse_math(False)
        axes.set_ylim(0, 1)

    return _chart("False positives per mm²", "Recall", draw)


def bland_altman(agreement: Mapping[str, Any], title: str = "") -> str:
    def draw(axes: Axes) -> None:
        pairs = list(zip(agreement["manual"], agreement["model"], strict=True))
        axes.scatter([(a + b) / 2 for a, b in pairs], [b - a for a, b in pairs], 14, _INK)
        axes.set_title(title, parse_math=False)
        for name, style in (("bias", "-"), ("lower", "--"), ("upper", "--")):
            axes.axhline(agreement[name], color=_FAINT, linestyle=style)

    return _chart("Mean of the two counts", "Model minus labels", draw)
