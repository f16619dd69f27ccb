"""Pages that need nothing but a browser. Users' text is always escaped."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from qpcells.core.files import write_whole


def number(value: Any, digits: int = 3) -> str:
    if isinstance(value, float):
        return "n/a" if math.isnan(value) else f"{value:,.{digits}f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def interval(bounds: Sequence[float], digits: int = 3) -> str:
    return (
        "n/a"
        if math.isnan(bounds[0])
        else f"{number(bounds[0], digits)} to {number(bounds[1], digits)}"
    )


def _write(path: Path, template: str, **values: Any) -> None:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("qpcells.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters.update(n=number, interval=interval)
    write_whole(path, pages.get_template(template).render(**values).encode(errors="replace"))


def _plots() -> object:
    from qpcells.reports import plots  # matplotlib is slow to import, and not every page needs it

    return plots


def write_model_card(path: Path, card: object) -> None:
    _write(path, "model_card.html", plots=_plots(), card=card)


def write_evaluation(path: Path, figures: Mapping[str, Any]) -> None:
    _write(path, "evaluation.html", plots=_plots(), **figures)


def write_gating(path: Path, image: object, views: Mapping[str, Any], table: str) -> None:
    _write(path, "gating.html", image=image, views=views, table=table)


def write_translation_card(
    path: Path, card: object, source: str | None, target: str | None, sheet: Sequence[Mapping]
) -> None:
    _write(path, "translation.html", card=card, source=source, target=target, sheet=sheet)


def write_report(path: Path, **values: Any) -> None:
    _write(path, "report.html", **values)


def write_study(path: Path, figures: Mapping[str, Any]) -> None:
    _write(path, "study.html", **figures)
