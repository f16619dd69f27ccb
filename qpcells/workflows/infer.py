"""`qpcells infer`: the main job."""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageType, PixelSize
from qpcells.core.threads import usable_cores
from qpcells.inference.analyst import Pool, Threads
from qpcells.inference.choosing import Request
from qpcells.inference.cluster import Cluster
from qpcells.inference.looks import Translation
from qpcells.inference.planning import ImagePlan, plan_image
from qpcells.inference.scope import Selection
from qpcells.inference.signals import ChannelRequest
from qpcells.inference.tiling import TILE_GRID_PX
from qpcells.markers.ihc import parse_compartment
from qpcells.models.mesmer import environment
from qpcells.models.store import LEAST_PPV, MESMER, open_model, require_classifier
from qpcells.projects.backends import BackendChoice
from qpcells.projects.project import PathLike, Project
from qpcells.projects.saving import Change, require_writable
from qpcells.workflows.common import Failures, listed, log
from qpcells.workflows.infer_run import ImageResult, Run
from qpcells.workflows.opening import open_image
from qpcells.workflows.scores import score_settings

TILE_RANGE_PX = (TILE_GRID_PX, 8192)


@dataclass
class InferResult:
    plans: list[ImagePlan]
    device: str
    backend: str
    images: list[ImageResult] = field(default_factory=list)
    """Those that were analysed; none in a dry run."""
    seconds: float = 0.0


class Progress:
    """Override these to follow a run."""

    def planning(self, label: str) -> None:
        """An image is about to be looked at."""

    def planned(self, result: InferResult) -> None:
        """Every choice is made, and nothing is written yet."""

    def advanced(self, label: str, area_mm2: float) -> None:
        """That much more of an image is done."""

    def failed(self, message: str) -> None:
        """An image is given up, and the others go on."""


def infer(
    project: PathLike,
    *,
    model: PathLike | None = None,
    type: str | None = None,
    marker: str | None = None,
    compartment: str | None = None,
    dab_thresholds: float | Iterable[float] | None = None,
    h_score: bool = False,
    nuclear: str | None = None,
    channels: str | Iterable[str] | None = None,
    subtract: str | None = None,
    subtract_factor: float = 1.0,
    expansion_um: float | None = None,
    translate: PathLike | None = None,
    min_ppv: float = LEAST_PPV,
    images: str | Iterable[str] | None = None,
    image_ids: int | Iterable[int] | None = None,
    regions: str | Iterable[str] | None = None,
    annotation_ids: str | Iterable[str] | None = None,
    whole_image: bool = False,
    slides: PathLike | Iterable[PathLike] | None = None,
    pixel_size_um: float | None = None,
    fresh: bool = False,
    dry_run: bool = False,
    device: str = "auto",
    precision: str = "auto",
    backend: str = "auto",
    workers: int | None = None,
    tile_px: int | None = None,
    cluster: str | None = None,
    jobs: int = 1,
    progress: Progress | None = None,
) -> InferResult:
    """Find, classify and measure the cells in a project's regions, and write them into it.

    The arguments are those of the command. If some images fail, the others are done and
    `PartlyFailedError` is raised with this function's result.
    """
    started, progress = time.monotonic(), progress or Progress()
    failures = Failures(progress.failed)
    opened = Project(project)
    chosen, finder = opened.select(listed(images), listed(image_ids)), opened.finder(listed(slides))
    _check_options(opened, workers, tile_px)
    request = Request(
        Selection(
            listed(regions), [str(i).strip().lower() for i in listed(annotation_ids)], whole_image
        ),
        model=open_model(model) if model else None,
        image_type=ImageType.parse(type) if type else None,
        pixel_size=None if pixel_size_um is None else PixelSize.given(pixel_size_um),
        workers=workers or usable_cores(),
        marker=marker,
        compartment=parse_compartment(compartment) if compartment else None,
        dab_thresholds=tuple(listed(dab_thresholds)),
        h_score=h_score,
        channels=ChannelRequest(nuclear, listed(channels), subtract, subtract_factor),
        expansion_um=expansion_um,
        least_ppv=min_ppv,
        translation=Translation(Path(translate)) if translate else None,
    )
    if h_score and len(request.dab_thresholds) == 1:
        raise QpcellsError("--h-score needs three of --dab-threshold, or none.")
    if request.model and not request.model.finds_cells:
        require_classifier(request.model)
        raise QpcellsError(
            f"{request.model.path} only classifies cells. Run infer without it, then `qpcells "
            "classify`."
        )
    if request.model and request.model.card.recipe == MESMER:  # say what is missing before any work
        environment.find_python()
        environment.find_weights(request.model.path)
    if not dry_run:
        require_writable(opened.path)
    opened.classes()  # a damaged class list should stop the run now, not at its end
    score_settings(opened)
    with (
        BackendChoice(backend, log.warning) as choice,
        ThreadPoolExecutor(1) as background,
        ExitStack() as resources,
    ):
        loading: Future[Pool]
        if cluster:
            remote = resources.enter_context(closing(Cluster(cluster, jobs, device, precision)))
            if not dry_run:
                remote.connect()  # before planning, so that Slurm's queue runs meanwhile
            loading = background.submit(lambda: remote)
        else:
            loading = background.submit(_threads, device, precision, request.workers)
        plans = []
        for image in chosen:
            progress.planning(opened.label(image))
            with failures.of(opened.label(image)):
                if not dry_run:
                    require_writable(opened.data_path(image))
                with open_image(image, finder, choice) as slide:
                    plans.append(plan_image(opened, image, slide, request))
            if loading.done():
                loading.result()
        _require_regions(plans, request.selection, failures)
        result = InferResult(plans, str(loading.result()), choice.backend.name)
        for plan in plans:
            for note in plan.notes:
                log.warning("%s: %s", plan.label, note)
        for note in dict.fromkeys(n for plan in plans for n in plan.model.card.fallbacks(min_ppv)):
            log.warning(note)
        progress.planned(result)

        run = Run(
            Change(opened, "infer", choice.backend),
            loading.result(),
            tile_px,
            fresh,
            lambda image: open_image(image, finder, choice),
            progress.advanced,
            failures,
        )
        result.images += run.analyse([plan for plan in plans if plan.areas and not dry_run])
    result.seconds = time.monotonic() - started
    return failures.checked(result)


def _check_options(project: Project, workers: int | None, tile_px: int | None) -> None:
    if not project.images:
        raise QpcellsError(f"{project.path} has no images. Add slides with `qpcells new`.")
    if workers is not None and not 1 <= workers <= 1024:
        raise QpcellsError(
            f"--workers {workers} is not between 1 and 1024. Leave it out to use every core."
        )
    low, high = TILE_RANGE_PX
    if tile_px is not None and not low <= tile_px <= high:
        raise QpcellsError(
            f"--tile-size {tile_px} is not between {low} and {high}. Leave it out for the fastest."
        )


def _require_regions(plans: Sequence[ImagePlan], selection: Selection, failures: Failures) -> None:
    if selection.restricted and not failures.messages and not any(plan.regions for plan in plans):
        wanted = ", ".join(f"'{name}'" for name in (*selection.classes, *selection.ids))
        raise QpcellsError(
            f"No image has an area annotation of the class or ID {wanted} that is larger than a "
            "cell. Check the spelling, and that the image was saved in QuPath."
        )


def _threads(name: str, precision: str, workers: int) -> Pool:
    """Import PyTorch, which takes a second that planning can use."""
    from qpcells.models.devices import choose_device

    return Threads(choose_device(name, precision), workers)
