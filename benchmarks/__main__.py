"""Time every command and its function, `infer` on many kinds of input, and the peers.

    python -m benchmarks [commands] [inputs] [peers] [--peer NAME=PYTHON ...] [--chart FILE]

It prints the tables of docs/performance.md.
"""

import argparse
import logging
import shutil
import tempfile
import time
from pathlib import Path

from matplotlib.figure import Figure

import qpcells
from benchmarks import commands, support
from benchmarks.inputs import INPUTS
from benchmarks.speed import add_peer_option, peer_rates
from qpcells.models.devices import cpu_has_bf16

_SIZES_MM2 = (2, 20)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def time_commands(folder: Path) -> None:
    seconds: dict[str, list[str]] = {}
    qpcells.demo(folder / "first")  # a program pays for its imports once
    for mm2 in _SIZES_MM2:
        (inputs := folder / str(mm2)).mkdir()
        commands.write_inputs(inputs, mm2)
        for from_python in (False, True):
            for step in commands.steps(inputs, inputs / str(from_python)):
                seconds.setdefault(step.label, []).append(f"{step.seconds(from_python):.2f}")
    header("Seconds", *(f"{n} mm², {way}" for n in _SIZES_MM2 for way in ("command", "Python")))
    for label, own in seconds.items():
        row(label, *own)


def time_inputs(folder: Path, only: str) -> None:
    header("Input", "mm²", "Cells", "Command", "Python", "CPU-s/mm²", "Memory")
    for number, (label, make) in enumerate(INPUTS.items()):
        if only in label:
            (own := folder / f"input-{number}").mkdir()
            study = make(own)
            twin = shutil.copytree(study.folder, own / "twin")
            cost, started = support.qpcells("infer", twin), time.perf_counter()
            images = qpcells.infer(study.path).images
            mm2, cells = (
                sum(i.area_mm2 for i in images),
                sum(sum(i.counts.values()) for i in images),
            )
            times = (f"{s:.1f} s" for s in (cost.wall_s, time.perf_counter() - started))
            row(
                label,
                f"{mm2:.3g}",
                f"{cells:,}",
                *times,
                f"{cost.cpu_s / mm2:.2f}",
                f"{cost.peak_mb:,.0f} MB",
            )
            shutil.rmtree(own)


def time_peers(folder: Path, peers: list[str], chart: Path | None) -> None:
    ours, theirs = {}, peer_rates(peers, "cpu")
    for model, mm2 in (("he-nuclei", 50), ("he-nuclei-large", 8)):
        area_mm2 = support.write_dense_slide(slide := folder / f"{model}.tif", mm2)
        for precision in ("bf16", "fp32") if cpu_has_bf16() else ("fp32",):
            project = qpcells.new(folder / f"{model}-{precision}", slide).path
            cost = support.qpcells(
                "infer", project, f"--model={model}", "--device=cpu", f"--precision={precision}"
            )
            ours[f"{model}, {precision}"] = cost.cpu_s / area_mm2
            print(f"{model}, {precision}, {area_mm2:.1f} mm²: {cost}")
    rates = dict(sorted((ours | theirs).items(), key=lambda item: item[1]))
    header("", "CPU-s/mm²", "Times the fastest")
    for name, rate in rates.items():
        row(name, f"{rate:.4g}", f"{rate / min(rates.values()):,.1f}")
    if chart:
        figure = Figure((7, 0.32 * len(rates) + 0.8), layout="constrained")
        axes = figure.subplots()
        for label, part, colour in (
            ("qpcells: the whole command", ours, "#1f6fb2"),
            ("Peers: the network alone", theirs, "#999999"),
        ):
            bars = axes.barh(
                [list(rates).index(n) for n in part], part.values(), color=colour, label=label
            )
            axes.bar_label(bars, fmt=lambda rate: f"{rate:,.{2 if rate < 10 else 0}f}", padding=3)
        axes.set(
            xscale="log",
            xlim=(0.1, 3 * max(rates.values())),
            xlabel="CPU-seconds for 1 mm² (log scale)",
        )
        axes.set_yticks(range(len(rates)), list(rates))
        axes.invert_yaxis()
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(chart, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["commands", "inputs", "peers"])
    add_peer_option(parser)
    parser.add_argument("--input", default="", help="only the inputs with this in their name")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    logging.getLogger("qpcells").setLevel(logging.ERROR)
    jobs = {
        "commands": time_commands,
        "inputs": lambda folder: time_inputs(folder, options.input),
        "peers": lambda folder: time_peers(folder, options.peer, options.chart),
    }
    for part in options.parts:
        with tempfile.TemporaryDirectory() as name:
            jobs[part](Path(name))


main()
