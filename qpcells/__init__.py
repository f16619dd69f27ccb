"""Find and classify every cell in the slides of a QuPath project.

Each command has a function here. They load on first use, so that importing qpcells is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qpcells.core.errors import PartlyFailedError, QpcellsError

if TYPE_CHECKING:
    from qpcells.models.store import list_models
    from qpcells.workflows.cells import cells
    from qpcells.workflows.convert import convert
    from qpcells.workflows.demo import demo
    from qpcells.workflows.doctor import doctor
    from qpcells.workflows.evaluate import evaluate
    from qpcells.workflows.existing import classify, measure
    from qpcells.workflows.export import export
    from qpcells.workflows.gate import gate
    from qpcells.workflows.importing import import_objects
    from qpcells.workflows.infer import infer
    from qpcells.workflows.info import info
    from qpcells.workflows.metadata import metadata
    from qpcells.workflows.new import new
    from qpcells.workflows.report import report
    from qpcells.workflows.review import review
    from qpcells.workflows.scripts import scripts
    from qpcells.workflows.setup import setup
    from qpcells.workflows.stain import stain
    from qpcells.workflows.study import study_new, study_report, study_serve
    from qpcells.workflows.teach import teach
    from qpcells.workflows.train import train
    from qpcells.workflows.transfer import transfer
    from qpcells.workflows.undo import undo

__version__ = "0.1.0"
__all__ = [
    "PartlyFailedError",
    "QpcellsError",
    "cells",
    "classify",
    "convert",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "gate",
    "import_objects",
    "infer",
    "info",
    "list_models",
    "measure",
    "metadata",
    "new",
    "report",
    "review",
    "scripts",
    "setup",
    "stain",
    "study_new",
    "study_report",
    "study_serve",
    "teach",
    "train",
    "transfer",
    "undo",
]

_HOMES = {
    "classify": "workflows.existing",
    "measure": "workflows.existing",
    "import_objects": "workflows.importing",
    "list_models": "models.store",
    **dict.fromkeys(("study_new", "study_serve", "study_report"), "workflows.study"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'qpcells' has no attribute '{name}'")
    return getattr(import_module(f"qpcells.{_HOMES.get(name, f'workflows.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__
