"""Time the commands that read a slide, from the command line and from Python.

python -m benchmarks.commands [--mm2 2 20]
"""

import argparse
import tempfile
import time
from pathlib import Path

import qpcells
from benchmarks import support

COMMANDS = {"infer": {}, "measure": {}, "classify": {"model": "he-nuclei"}, "review": {}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mm2", type=float, nargs="+", default=[2, 20])
    for mm2 in parser.parse_args().mm2:
        with tempfile.TemporaryDirectory() as name:
            slide, by_cli, by_api = (Path(name, part) for part in ("dense.tif", "cli", "api"))
            print(f"{support.write_dense_slide(slide, mm2):.1f} mm²")
            qpcells.new(by_cli, slide)
            qpcells.new(by_api, slide)
            for command, options in COMMANDS.items():
                flags = [f"--{key}={value}" for key, value in options.items()]
                cost = support.qpcells(command, by_cli, *flags)
                started = time.perf_counter()
                getattr(qpcells, command)(by_api, **options)
                print(f"  {command:9}{cost}; from Python {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
