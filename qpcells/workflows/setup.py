"""`qpcells setup`."""

from pathlib import Path

from qpcells.core.errors import QpcellsError
from qpcells.models.mesmer.environment import set_up
from qpcells.models.store import MESMER
from qpcells.workflows.common import log


def setup(tool: str, *, python: str | None = None) -> Path:
    """Make the environment of an outside tool, and return its Python. The only one is `mesmer`."""
    if tool.lower() != MESMER:
        raise QpcellsError(f"There is nothing to set up for '{tool}'. Only {MESMER} needs it.")
    log.warning("deepcell is for non-commercial academic use. It takes 2 GB and a few minutes.")
    return set_up(python)
