"""Coverage-guided fuzzing of the data file parser. Needs `pip install atheris`.

python -m tests.stress.fuzz CORPUS -max_total_time=1200 -rss_limit_mb=1024 -timeout=20
"""

import shutil
import sys
import warnings
from pathlib import Path

import atheris

# Compiled loops cannot be instrumented, so they load first.
import qpcells.core.outlines
import qpcells.projects.javastream.kernels

with atheris.instrument_imports(include=["qpcells"]):
    import qpcells.projects.javastream.packer
    import qpcells.projects.qpdata.columns  # noqa: F401
    from tests.stress.exercise import exercise


def main():
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(sorted(Path(__file__).parents[1].glob("fixtures/**/*.qpdata"))):
        shutil.copyfile(seed, corpus / f"seed-{number}")
        assert exercise(seed.read_bytes(), packed=True)
    warnings.simplefilter("error")
    atheris.Setup(sys.argv, lambda content: exercise(content, packed=sum(content[-600:]) % 2))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
