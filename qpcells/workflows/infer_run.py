"""Search the planned images and write their cells, with no device left waiting."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from qpcells.core.classes import class_parts
from qpcells.core.images import ImageEntry
from qpcells.core.memory import release_freed_memory
from qpcells.core.regions import TISSUE_CLASS
from qpcells.inference.analysing import analysing
from qpcells.inference.analyst import Pool
from qpcells.inference.blocks import Found
from qpcells.inference.merging import Merged, merge
from qpcells.inference.planning import ImagePlan
from qpcells.inference.scoring import COLOURS as SCORE_COLOURS
from qpcells.markers.ihc import is_call
from qpcells.projects.edit import Edit
from qpcells.projects.record import current_record
from qpcells.projects.saving import Change
from qpcells.slides.slide import Slide
from qpcells.workflows.common import Failures, log
from qpcells.workflows.scores import refresh_scores

_TISSUE_COLOUR = (0, 150, 170)
_SMALL_MM2, _SMALL_AT_ONCE = 1, 8
_LARGE_MM2 = 10  # from here on, writing needs as much memory as the search gave up


@dataclass(frozen=True)
class ImageResult:
    id: int
    name: str
    area_mm2: float
    counts: dict[str, int]
    """The new cells, by class."""
    replaced: int
    """Untouched cells of an earlier run that were removed."""
    kept: int
    """Cells that a person changed, added, deleted or reviewed, which were left so."""

    def _grades(self) -> Counter[str]:
        grades: Counter[str] = Counter()
        for name, count in self.counts.items():
            if is_call(name):
                grades[class_parts(name)[-1].capitalize()] += count
        return grades

    @property
    def positive_share(self) -> float | None:
        """Of the new cells that were called, if any were."""
        grades = self._grades()
        return 1 - grades["Negative"] / grades.total() if grades else None

    @property
    def h_score(self) -> float | None:
        grades = self._grades()
        points = sum(grade * grades[f"{grade}+"] for grade in (1, 2, 3))
        return 100 * points / grades.total() if points else None


class _Search(NamedTuple):
    plan: ImagePlan
    slide: Slide
    finish: Callable[[], Found]
    held: ExitStack


@dataclass
class Run:
    change: Change
    pool: Pool
    tile_px: int | None
    fresh: bool
    opener: Callable[[ImageEntry], AbstractContextManager[Slide]]
    advanced: Callable[[str, float], None]
    """Gets an image's label and the mm² that were just done."""
    failures: Failures

    def analyse(self, plans: Sequence[ImagePlan]) -> Iterator[ImageResult]:
        """Write each image while the next is searched, so that no device waits for the disk."""
        writing: list[tuple[str, Future[ImageResult]]] = []

        def written() -> Iterator[ImageResult]:
            while writing:
                label, future = writing.pop()
                with self.failures.of(label):
                    yield future.result()

        with ExitStack() as unwritten, ThreadPoolExecutor(1) as writer:
            for plan, slide, finish, held in self._searches(plans, unwritten):
                with self.failures.of(plan.label), held:
                    found = finish()
                    yield from written()
                    job = partial(self._write, plan, slide, found, held.pop_all())
                    if plan is plans[-1]:  # here, Ctrl+C can stop it
                        yield job()
                    else:
                        writing.append((plan.label, writer.submit(job)))
            yield from written()

    def _searches(self, plans: Sequence[ImagePlan], unwritten: ExitStack) -> Iterator[_Search]:
        """One small image would leave most workers idle, so the next few are started early."""
        ahead: deque[_Search] = deque()
        for plan in plans:
            while ahead and not (len(ahead) < _SMALL_AT_ONCE and _go_together(ahead[0].plan, plan)):
                yield ahead.popleft()
            with self.failures.of(plan.label), ExitStack() as held:
                slide = held.enter_context(self.opener(plan.image))
                advanced, folder = partial(self._advanced, plan), self.change.project.folder
                finish = held.enter_context(
                    analysing(plan, slide, self.pool, self.tile_px, folder, advanced)
                )
                ahead.append(_Search(plan, slide, finish, unwritten.enter_context(held.pop_all())))
        while ahead:
            yield ahead.popleft()

    def _advanced(self, plan: ImagePlan, share: float) -> None:
        self.advanced(plan.label, share * plan.area_mm2)

    def _write(self, plan: ImagePlan, slide: Slide, found: Found, held: ExitStack) -> ImageResult:
        slide.forget_pixels()
        if plan.area_mm2 > _LARGE_MM2:
            release_freed_memory()
        project = self.change.project
        colours = plan.colours
        if plan.tissue:
            colours[TISSUE_CLASS] = _TISSUE_COLOUR

        def prepare(edit: Edit) -> Merged:
            record = current_record(project, plan.image, edit.data.index)
            merged = merge(edit, plan, found, record, self.fresh)
            refresh_scores(project, plan.image, edit, slide)
            return merged

        with held:
            merged = self.change.edit_image(plan.image, prepare, SCORE_COLOURS | colours)
        self.change.add_classes(colours)
        if merged.incomplete:
            log.warning(
                "%s: Its regions grew during the run. Run infer again to fill the new parts.",
                plan.label,
            )
        return ImageResult(
            plan.image.id, plan.label, plan.area_mm2, merged.counts, merged.replaced, merged.kept
        )


def _go_together(first: ImagePlan, second: ImagePlan) -> bool:
    small = max(first.area_mm2, second.area_mm2) < _SMALL_MM2
    return small and first.model.path == second.model.path
