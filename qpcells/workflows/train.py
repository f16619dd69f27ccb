"""`qpcells train`."""

import hashlib
import math
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from qpcells.core.classes import class_colour
from qpcells.core.errors import QpcellsError
from qpcells.core.files import explained_write, scratch_file
from qpcells.core.images import ImageType
from qpcells.core.objects import Colour
from qpcells.datasets.labelled import TEST
from qpcells.datasets.vocabulary import among
from qpcells.models.devices import Device, choose_device
from qpcells.models.store import (
    CYCLEGAN,
    MODEL_SUFFIX,
    POINT_RECIPES,
    ModelCard,
    save_model,
)
from qpcells.projects.project import PathLike, Project
from qpcells.projects.saving import require_writable
from qpcells.reports.pages import write_model_card
from qpcells.training import choosing, planning
from qpcells.training.cards import make_card
from qpcells.training.loop import Budget, History, fit, rank, training_processes
from qpcells.training.planning import Split, Surveyed
from qpcells.training.recipes import Setup, prepare
from qpcells.workflows.common import listed, log
from qpcells.workflows.sources import NO_LABELS, is_project, labelled_images
from qpcells.workflows.train_translation import (
    TrainedTranslation,
    TranslationRequest,
    train_translations,
)

_LEAST_SECONDS, _CLOSING_SECONDS = 1, 4


@dataclass(frozen=True)
class TrainPlan:
    images: list[Surveyed]
    test_images: int
    """Those of test splits and random review fields, which training never sees."""
    setup: Setup
    splits: list[Split]
    how_split: str
    device: str
    minutes: float | None


@dataclass(frozen=True)
class Trained:
    path: Path
    card: ModelCard
    page: Path
    history: History
    start_score: float | None
    """The starting model's score on the same validation data."""
    test: dict[str, float] | None = None
    """A fold's scores on its own held-out patients."""

    @property
    def score(self) -> float:
        return self.history.best["score"] if self.history.best else math.nan


@dataclass
class TrainResult:
    plan: TrainPlan | None
    """None for a CycleGAN, which needs no labels."""
    models: list[Trained] = field(default_factory=list)
    translations: list[TrainedTranslation] = field(default_factory=list)


class TrainProgress:
    """Override these to follow a training."""

    def planned(self, plan: TrainPlan) -> None:
        """The data is checked, and nothing is trained yet."""

    def advanced(self, share: float, history: History) -> None:
        """That share of all the training is done."""


def train(
    sources: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    recipe: str | None = None,
    settings: str | None = None,
    start: PathLike | None = None,
    minutes: float | None = None,
    folds: int | None = None,
    fold: int | None = None,
    stratify: str | Iterable[str] | None = None,
    folds_file: PathLike | None = None,
    class_map: PathLike | None = None,
    leave_out: str | Iterable[str] | None = None,
    like: PathLike | Iterable[PathLike] | None = None,
    per: str | None = None,
    channels: str | Iterable[str] | None = None,
    type: str | None = None,
    pixel_size_um: float | None = None,
    slides: PathLike | Iterable[PathLike] | None = None,
    device: str = "auto",
    dry_run: bool = False,
    progress: TrainProgress | None = None,
) -> TrainResult:
    """Train a model on projects and datasets. The arguments are those of the command.

    `start` is its `--from`. An interrupted training goes on when it is called again.
    """
    deadline = time.monotonic() + 60 * (math.inf if minutes is None else minutes)
    if minutes is not None and not 0 < minutes < math.inf:
        raise QpcellsError(
            f"--minutes {minutes:g} is not above zero. Leave it out to train in full."
        )
    if folds is not None and folds < 3:
        raise QpcellsError("--folds needs at least 3: one each to train, validate and test on.")
    path = Path(out).expanduser().absolute()
    path = path if path.suffix else path.with_suffix(MODEL_SUFFIX)
    require_writable(path)
    if fold is not None and not 1 <= fold <= (folds or 0):
        raise QpcellsError(f"--fold {fold} is not one of --folds, counted from 1.")
    paths = [Path(source).expanduser() for source in listed(sources)]
    progress = progress if progress and rank() == 0 else TrainProgress()
    if (recipe or "").lower() == CYCLEGAN:
        if start or folds:
            raise QpcellsError("A CycleGAN takes neither --from nor --folds. Leave them out.")
        targets = [Path(target).expanduser() for target in listed(like)]
        request = TranslationRequest(
            paths,
            targets,
            per,
            listed(channels),
            (settings or "fast").lower(),
            listed(slides),
            pixel_size_um,
        )
        with training_processes(choose_device(device)) as chosen:
            done = train_translations(request, path, chosen, deadline, dry_run, progress.advanced)
        return TrainResult(None, translations=done)
    if like or per or channels:
        raise QpcellsError("--like, --per and --channel are for --recipe cyclegan. Leave them out.")
    recipe, first = choosing.choose_start(recipe, start)
    if first and first.path.resolve() == path.resolve():
        raise QpcellsError(
            f"{path} is the model to start from, and might be the better one. Choose another --out."
        )
    with ExitStack() as resources:
        chosen = resources.enter_context(training_processes(choose_device(device)))
        by_source: dict[str, list[Surveyed]] = {}
        held_back = 0
        for source in paths:
            images = labelled_images(source, resources, listed(slides), pixel_size_um)
            if leave_out:
                images = [image.without(among(listed(leave_out))) for image in images]
            held_back += sum(image.split == TEST for image in images)
            name = (Project(source).folder if is_project(source) else source.absolute()).name
            name += "'" * sum(other.rstrip("'") == name for other in by_source)
            by_source[name] = [Surveyed.of(image, name) for image in images if image.split != TEST]
            if not planning.total(by_source[name]):
                only_test = "has labels only for testing. Label a region of class Training."
                raise QpcellsError(f"{source} {only_test if held_back else NO_LABELS}")
        surveyed = [image for images in by_source.values() for image in images]
        stain = planning.choose_stain(by_source, ImageType.parse(type) if type else None)
        setup = choosing.choose_setup(recipe, first, start, surveyed, stain, class_map, settings)
        if recipe in POINT_RECIPES:
            surveyed = [
                Surveyed.of(s.image.without(lambda name: name not in setup.meanings), s.source)
                for s in surveyed
            ]
        if folds:
            file = Path(folds_file) if folds_file else path.with_suffix(".folds.json")
            divided, how = choosing.fold_splits(
                surveyed, folds, listed(stratify), file, save=not dry_run and rank() == 0
            )
        else:
            split, how = planning.choose_split(surveyed)
            divided = [split]
        plan = TrainPlan(surveyed, held_back, setup, divided, how, str(chosen), minutes)
        progress.planned(plan)
        warnings = (
            planning.warnings_about(split, setup.classes, setup.meanings) for split in divided
        )
        for warning in (
            dict.fromkeys(text for texts in warnings for text in texts) if rank() == 0 else ()
        ):
            log.warning(warning)
        result = TrainResult(plan)
        if not dry_run:
            colours = {
                n: c
                for source in paths
                if is_project(source)
                for n, c in Project(source).classes().items()
            }
            _Run(plan, chosen, colours, progress).all(path, deadline, fold, result)
    return result


@dataclass
class _Run:
    plan: TrainPlan
    device: Device
    colours: dict[str, Colour]
    progress: TrainProgress

    def all(self, path: Path, deadline: float, fold: int | None, result: TrainResult) -> None:
        count, checkpoints = len(self.plan.splits), []
        with explained_write(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        for number, split in enumerate(self.plan.splits):
            if fold not in (None, number + 1):
                continue
            own = path.with_suffix(f".fold{number + 1}{path.suffix}") if count > 1 else path
            checkpoints.append(own.with_suffix(".checkpoint"))
            now = time.monotonic()
            if trained := self._one(
                (0, 1) if fold else (number / count, 1 / count),
                split,
                own,
                checkpoints[-1],
                now + (deadline - now) / (1 if fold else count - number),
            ):
                result.models.append(trained)
        # They stay until every fold is done, so that a finished fold is not trained again.
        for checkpoint in checkpoints if rank() == 0 else ():
            checkpoint.unlink(missing_ok=True)

    def _one(
        self,
        shares: tuple[float, float],
        split: Split,
        path: Path,
        checkpoint: Path,
        deadline: float,
    ) -> Trained | None:
        setup = self.plan.setup
        sides = [
            [(s.source, s.image.id, sorted(s.labels.items())) for s in side]
            for side in (split.training, split.validation)
        ]
        signature = hashlib.sha256(
            repr((sides, replace(setup, start=None), setup.start and setup.start.card)).encode()
        ).hexdigest()
        with explained_write(path), scratch_file(path.parent) as scratch:
            prepared = prepare(setup, split, self.device, scratch)
            budget = Budget(
                prepared.most_steps,
                max(deadline - time.monotonic() - _CLOSING_SECONDS, _LEAST_SECONDS),
                prepared.validations,
            )
            history = fit(
                prepared.task,
                budget,
                self.device,
                checkpoint,
                signature,
                lambda share, h: self.progress.advanced(shares[0] + share * shares[1], h),
            )
            if rank():
                return None
            assert history.best
            scored = prepared.score(split.test, history.best["thresholds"]) if split.test else None
            test = next(iter(scored.figures.values())) if scored else None
        known = {**(setup.start.card.colours if setup.start else {}), **self.colours}
        card = make_card(
            path.stem,
            setup,
            split,
            prepared,
            history,
            {name: class_colour(name, known) for name in setup.classes},
            test,
        )
        save_model(path, card, prepared.task.network)
        write_model_card(page := path.with_suffix(".html"), card)
        if warning := card.training.get("warning"):
            log.warning("%s: %s", path.name, warning)
        return Trained(path, card, page, history, card.training.get("start_score"), test)
