"""Time the whole `infer` command on dense real tissue, against StarDist's network alone.

python -m benchmarks.speed --stardist-python PYTHON_WITH_STARDIST_AND_TENSORFLOW
"""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

from benchmarks.support import measured, qpcells, write_dense_slide


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stardist-python")
    parser.add_argument("--mm2", type=float, default=50)
    parser.add_argument("--pixel-size", type=float, default=0.5, choices=[0.5, 0.25])
    parser.add_argument("--codec", default="jpeg", choices=["jpeg", "jpeg2000"])
    parser.add_argument("--precision", nargs="+", default=["auto", "fp32"])
    parser.add_argument("--rerun", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        slide, project = Path(name, "dense.tif"), Path(name, "study")
        write_dense_slide(slide, 2, options.pixel_size, options.codec)
        qpcells("new", project, slide)
        print("First run, on 2 mm²; it compiles what is not yet cached:", qpcells("infer", project))
        area_mm2 = write_dense_slide(slide, options.mm2, options.pixel_size, options.codec)
        peer_s = None
        if options.stardist_python:
            script = Path(__file__).with_name("stardist_network.py")
            peer_s = float(measured(options.stardist_python, script, area_mm2).printed.split()[-1])
            print(f"StarDist's network on {area_mm2:.1f} mm²: {peer_s:.1f} s CPU")
        for precision in options.precision:
            shutil.rmtree(project)
            qpcells("new", project, slide)
            cost = qpcells("infer", project, "--device", "cpu", "--precision", precision)
            device, wrote = (
                re.findall(p, cost.printed)[0] for p in (r"Device +(.*)", r"Wrote (.* mm²)")
            )
            ratio = f", {peer_s / cost.cpu_s:.2f} times as fast as StarDist" if peer_s else ""
            print(
                f"{device}: {cost}, wall/CPU {cost.wall_s / cost.cpu_s:.2f}, "
                f"{cost.cpu_s / area_mm2:.3f} s/mm², {wrote}{ratio}"
            )
            if options.rerun:
                print(
                    "Again:", qpcells("infer", project, "--device", "cpu", "--precision", precision)
                )


if __name__ == "__main__":
    main()
