"""Time the whole `infer` command on dense real tissue, against peers' networks alone.

python -m benchmarks.speed [--peer stardist=PYTHON ...] [--device cuda]
"""

import argparse
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.support import measured, qpcells, write_dense_slide

_PEER_MM2 = {"stardist": 10, "instanseg": 1, "cellpose3": 1}
"""How much a peer runs on a CPU. The others run one tile."""


def add_peer_option(parser: argparse.ArgumentParser) -> None:
    help_text = "a name from peer.py, and the Python of its own environment"
    parser.add_argument("--peer", nargs="+", default=[], metavar="NAME=PYTHON", help=help_text)


def peer_rates(peers: Sequence[str], device: str) -> dict[str, float]:
    """Return each peer's seconds a mm²: CPU time on a CPU, and wall time on a GPU."""
    rates, script = {}, Path(__file__).with_name("peer.py")
    for name, _, python in (peer.partition("=") for peer in peers):
        job = (_PEER_MM2.get(name, 0),) if device == "cpu" else (50, device)
        rates[name] = float(measured(python, "-P", script, name, *job).printed.split()[-1])
        print(f"{name}, network alone: {rates[name]:.4g} s/mm²", flush=True)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_option(parser)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default="he-nuclei")
    parser.add_argument("--mm2", type=float, nargs="+", default=[50])
    parser.add_argument("--slides", type=int, default=1)
    parser.add_argument("--crowded", action="store_true", help="use only the most crowded fields")
    parser.add_argument("--precision", nargs="+", default=["auto"])
    parser.add_argument("--rerun", action="store_true")
    options = parser.parse_args()
    how = ("--device", options.device, "--model", options.model)
    on_cpu = options.device == "cpu"
    infer = sys.executable, "-m", "benchmarks.clocked" if on_cpu else "qpcells", "infer"
    with tempfile.TemporaryDirectory() as name:
        slides = [Path(name, f"{number}.tif") for number in range(options.slides)]
        project = Path(name, "study")
        write_dense_slide(slides[0], 2)
        qpcells("new", project, slides[0])
        print(
            "First run, on 2 mm²; it compiles what is not yet cached:",
            qpcells("infer", project, *how),
        )
        peers = peer_rates(options.peer, options.device)
        for mm2 in options.mm2:
            area_mm2 = write_dense_slide(slides[0], mm2, crowded=options.crowded) * len(slides)
            for slide in slides[1:]:
                shutil.copyfile(slides[0], slide)
            for precision in options.precision:
                shutil.rmtree(project)
                qpcells("new", project, *slides)
                for again in ("", "Again, ")[: 1 + options.rerun]:
                    cost = measured(*infer, project, *how, "--precision", precision)
                    device, wrote = (
                        re.findall(p, cost.printed)[0] for p in (r"Device +(.*)", r"Wrote (.* mm²)")
                    )
                    rate = (cost.cpu_s if on_cpu else cost.wall_s) / area_mm2
                    ratios = [
                        f"{peer / rate:.2f} times as fast as {n}" for n, peer in peers.items()
                    ]
                    if on_cpu:
                        rest = 1 - float(cost.printed.split()[-1]) / cost.cpu_s
                        ratios.append(f"{rest:.1%} outside the network")
                    print(
                        f"{again}{device}: {cost}",
                        f"{rate:.4f} s/mm²",
                        wrote,
                        *ratios,
                        sep=", ",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
