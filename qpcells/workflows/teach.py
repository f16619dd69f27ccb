"""`qpcells teach`: the whole chain of Remedios et al., from fluorescence to models for H&E."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from qpcells.core.classes import NUCLEUS, class_parts
from qpcells.core.errors import QpcellsError
from qpcells.core.files import digest, exists, write_whole
from qpcells.core.tables import as_text
from qpcells.markers.rules import read_rules
from qpcells.models.store import CYCLEGAN, MODEL_SUFFIX
from qpcells.projects.arrays import require_known_version
from qpcells.projects.project import PathLike, Project
from qpcells.projects.qpproj import json_bytes, read_json
from qpcells.workflows.common import listed, log
from qpcells.workflows.evaluate import evaluate
from qpcells.workflows.gate import FOLDER, TABLE_NAME, gate
from qpcells.workflows.infer import infer
from qpcells.workflows.stain import stain
from qpcells.workflows.train import train

FORMAT_VERSION = 1


@dataclass
class TeachResult:
    folder: Path
    models: list[Path] = field(default_factory=list)
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each evaluation's figures, by the name of its folder."""


class _Steps:
    """Remembers what is done, so that a second run goes on from there."""

    def __init__(
        self, path: Path, options: dict[str, Any], announce: Callable[[str], None]
    ) -> None:
        self._path, self._announce = path, announce
        self._state: dict[str, Any] = (
            read_json(path) if exists(path) else {"format_version": FORMAT_VERSION, "done": []}
        )
        require_known_version(self._state.get("format_version", FORMAT_VERSION), path)
        for name, value in options.items():
            self.require_same(name, value)

    def require_same(self, name: str, value: object) -> None:
        if self._state.setdefault(name, value) != value:
            raise QpcellsError(
                f"{self._path.parent} was begun with other {name}. Choose another --out."
            )

    def run(self, name: str, work: Callable[[], object]) -> None:
        if name not in self._state.setdefault("done", []):
            self._announce(name)
            work()
            self._state["done"].append(name)
            self.save()

    def save(self) -> None:
        write_whole(self._path, json_bytes(self._state))


def teach(
    project: PathLike,
    out: PathLike,
    *,
    rules: PathLike = "immune",
    thresholds: PathLike | None = None,
    like: PathLike | None = None,
    real: PathLike | None = None,
    translate_sites: bool = False,
    folds: int = 5,
    fold: int | None = None,
    stratify: str | Iterable[str] | None = None,
    narrow: bool = False,
    minutes: float | None = None,
    device: str = "auto",
    announce: Callable[[str], None] = lambda _: None,
) -> TeachResult:
    """Gate, stain, train a segmenter and a classifier on the same folds, and evaluate them.

    `minutes` bounds each network. `announce` gets the name of each step as it starts.
    """
    source, folder = Project(project), Path(out).expanduser().absolute()
    classes = [rule.name for rule in read_rules(str(rules))[0].classes]
    if translate_sites and not real:
        raise QpcellsError("--translate-sites needs labelled real H&E. Pass it as --real.")
    if folds < 3 or not 1 <= (1 if fold is None else fold) <= folds:
        raise QpcellsError(
            "--folds needs at least 3, and --fold must be one of them, counted from 1."
        )
    for named in filter(None, (like, real)):
        if not exists(Path(named).expanduser()):
            raise QpcellsError(f"There is no project or dataset {named}. Check the path.")
    options = {
        "images": [image.name for image in source.images],
        "rules": classes,
        "settings": [bool(like), folds, narrow],
    }
    steps, result = _Steps(folder / "steps.json", options, announce), TeachResult(folder)
    fitted = partial(train, minutes=minutes, device=device)
    gan = partial(fitted, recipe=CYCLEGAN, settings="fast" if narrow else "paper")
    virtual, look = folder / "virtual", folder / f"look{MODEL_SUFFIX}"

    steps.run("Find cells", lambda: _find_cells(source, device))
    steps.run("Gate", lambda: _gate(source, rules, thresholds))
    steps.require_same(
        "thresholds",
        digest(
            Path(thresholds).expanduser() if thresholds else source.folder / FOLDER / TABLE_NAME
        ),
    )
    steps.save()
    if like:
        steps.run("Learn the look of H&E", lambda: gan(source.path, look, like=like))
    steps.run(
        "Stain", lambda: stain(source.path, virtual, model=look if like else None, device=device)
    )

    goblets = [name for name in classes if "goblet" in class_parts(name.casefold())]
    segmenters: dict[str, list[str]] = {"segmenter": goblets} | (
        {"segmenter-with-goblets": []} if goblets else {}
    )
    numbers = [fold] if fold else list(range(1, folds + 1))
    one_class = _write_class_map(folder / "one-class.csv", classes)

    def file(name: str, number: int) -> Path:
        return folder / f"{name}.fold{number}{MODEL_SUFFIX}"

    def scored(name: str, data: PathLike, **how: Any) -> None:
        page = folder / "scores" / name
        steps.run(f"Evaluate {name}", lambda: evaluate(data, out=page, device=device, **how))
        result.scores[name] = read_json(page / "evaluation.json")

    for number in numbers:
        shared = partial(
            fitted,
            virtual,
            folds=folds,
            fold=number,
            stratify=listed(stratify),
            folds_file=folder / "folds.json",
        )
        for name, left_out in segmenters.items():
            recipe = "hovernet-narrow" if narrow else "hovernet"
            steps.run(
                f"Train {name}, fold {number}",
                partial(
                    shared, folder / name, recipe=recipe, class_map=one_class, leave_out=left_out
                ),
            )
        steps.run(
            f"Train classifier, fold {number}",
            partial(shared, folder / "classifier", recipe="resnet18"),
        )
        result.models += [file(name, number) for name in (*segmenters, "classifier")]
        held_out = {"patients": read_json(folder / "folds.json")["groups"][number - 1]}
        scored(
            f"virtual-true-centres-fold{number}",
            virtual,
            model=file("classifier", number),
            **held_out,
        )
        for name, left_out in segmenters.items():
            scored(
                f"virtual-{name}-fold{number}",
                virtual,
                model=file(name, number),
                classifier=file("classifier", number),
                leave_out=left_out,
                **held_out,
            )

    if real:
        if translate_sites:
            steps.run(
                "Learn each site's translation",
                lambda: gan(real, folder / "site", like=virtual, per="site"),
            )
        classifiers, finders = (
            [file(name, n) for n in numbers] for name in ("classifier", "segmenter")
        )
        for translation in [None, *[folder / "site"] * translate_sites]:
            ending = "-translated" * bool(translation) + f"-fold{fold}" * bool(fold)
            scored(f"real-true-centres{ending}", real, model=classifiers, translate=translation)
            scored(
                f"real-segmenter{ending}",
                real,
                model=finders,
                classifier=classifiers,
                translate=translation,
            )
    return result


def _find_cells(project: Project, device: str) -> None:
    empty = []
    for image in project.images:
        with project.read(image) as data:
            empty += [] if data.detections else [image.id]
    if empty:
        infer(project.path, image_ids=empty, device=device)


def _gate(project: Project, rules: PathLike, thresholds: PathLike | None) -> None:
    result = gate(project.path, rules=rules, thresholds=thresholds)
    if any(image.unconfirmed for image in result.images):
        log.warning(
            "Some thresholds in %s are unconfirmed proposals, so all that follows rests on them.",
            result.table,
        )


def _write_class_map(path: Path, classes: Sequence[str]) -> Path:
    text = io.StringIO()
    csv.writer(text).writerows(
        [("label", "class"), *((as_text(name), NUCLEUS) for name in classes)]
    )
    write_whole(path, text.getvalue().encode())
    return path
