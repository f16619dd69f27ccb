"""`qpcells report`."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

from qpcells import __version__
from qpcells.analysis.quality import class_flags
from qpcells.analysis.scores import AREA, Score
from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, write_whole
from qpcells.core.images import ImageEntry, PixelSize
from qpcells.core.objects import Annotation
from qpcells.core.regions import Role, is_reviewed, role_of
from qpcells.core.tables import as_text
from qpcells.evaluation.correcting import Estimate
from qpcells.inference.choosing import choose_pixel_size
from qpcells.inference.scoring import COLOURS, ImageScores, ScoreSettings, is_renewed
from qpcells.projects.backends import BackendChoice
from qpcells.projects.locating import SlideFinder
from qpcells.projects.project import PathLike, Project
from qpcells.projects.record import current_record
from qpcells.projects.saving import require_writable
from qpcells.reports.pages import write_report
from qpcells.workflows.checked import Checked, checked_fields, corrected
from qpcells.workflows.common import Failures, listed, log
from qpcells.workflows.opening import open_image
from qpcells.workflows.report_pictures import SlidePictures
from qpcells.workflows.scores import score_settings, tissue_of

WHOLE = "All that was analysed"
_CLOSE_UPS_UP_TO, _MAPS_UP_TO = 10, 60  # images; beyond that the file would be too large to open


@dataclass(frozen=True)
class RegionScores:
    annotation: Annotation
    scores: list[Score]

    @property
    def label(self) -> str:
        return self.annotation.name or self.annotation.class_name or "Annotation"

    @property
    def reviewed(self) -> bool:
        return is_reviewed(self.annotation)

    def value(self, kind: str, class_name: str = "") -> float | None:
        return next(
            (s.value for s in self.scores if (s.kind, s.class_name) == (kind, class_name)), None
        )


@dataclass(frozen=True)
class ImageReport:
    name: str
    metadata: dict[str, str]
    regions: list[RegionScores]
    """First all that was analysed, for each plane."""
    checked: Checked
    corrected: list[tuple[str, float, Estimate]]
    flags: list[str]
    steps: dict[str, Any]
    pictures: dict[str, Any]


@dataclass
class ReportResult:
    page: Path
    table: Path
    images: list[ImageReport] = field(default_factory=list)
    corrected: list[tuple[str, float, Estimate]] = field(default_factory=list)
    """Each class's density over all the images: by the model, and as reviewed fields correct it."""


def report(
    project: PathLike,
    out: PathLike,
    *,
    images: str | Iterable[str] | None = None,
    slides: PathLike | Iterable[PathLike] | None = None,
    pixel_size_um: float | None = None,
) -> ReportResult:
    """Write one page of scores and pictures, and the same numbers as a CSV beside it.

    Scores are worked out afresh, and the project is not changed.
    """
    opened, failures, page = Project(project), Failures(), Path(out).expanduser().absolute()
    page = page if page.suffix else page.with_suffix(".html")
    if page.suffix.lower() not in (".html", ".htm"):
        raise QpcellsError(f"{page} is not a page. Give --out a name that ends in .html.")
    require_writable(page)
    result, chosen, settings = (
        ReportResult(page, page.with_suffix(".csv")),
        opened.select(listed(images)),
        score_settings(opened),
    )
    _require_ours(result.table)
    given = None if pixel_size_um is None else PixelSize.given(pixel_size_um)
    with BackendChoice("auto", log.warning) as choice:
        run = _Run(opened, opened.finder(listed(slides)), choice, settings, given, len(chosen))
        for image in chosen:
            with failures.of(opened.label(image)):
                result.images += filter(None, [run.of(image)])
    if not result.images:
        failures.checked(result)
        raise QpcellsError(
            f"{opened.path} has no analysed region to report on. Run `qpcells infer` first."
        )
    result.corrected = list(corrected([image.checked for image in result.images]))
    classes = [
        *dict.fromkeys(
            s.class_name for i in result.images for s in i.regions[0].scores if s.kind == "density"
        )
    ]
    about = {
        "project": opened.folder.name,
        "version": __version__,
        "date": date.today().isoformat(),
        "settings": asdict(settings),
    }
    left_out = len(chosen) - len(result.images)
    write_whole(result.table, _tidy(result))
    write_report(
        page,
        result=result,
        classes=classes,
        left_out=left_out,
        errors=failures.messages,
        area=AREA,
        **about,
    )
    return failures.checked(result)


@dataclass
class _Run:
    project: Project
    finder: SlideFinder
    choice: BackendChoice
    settings: ScoreSettings
    pixel_size: PixelSize | None
    images: int

    def of(self, image: ImageEntry) -> ImageReport | None:
        label, slide, flags = self.project.label(image), None, []
        with self.project.read(image) as data, ExitStack() as resources:
            record = current_record(self.project, image, data.index)
            if not (data.detections or record.runs.ground):
                return None
            try:
                slide = resources.enter_context(open_image(image, self.finder, self.choice))
            except QpcellsError as error:
                if not image.description:
                    raise
                log.warning("%s: The report has no pictures of it. %s", label, error)
                flags.append(
                    "Its slide could not be opened, so it has no pictures and no checks of quality."
                )
            seen = slide.description if slide else image.description
            assert seen
            seen = replace(
                seen, pixel_size=(size := choose_pixel_size(image, seen, self.pixel_size)[0])
            )
            if slide:
                slide.use_pixel_size(size)
            tissue = cache(lambda: tissue_of(slide, data.image_type)) if slide else None
            scores = ImageScores(data.annotations, data.index, record, seen, self.settings, tissue)
            if not scores.ground:
                return None
            margins = scores.margins()
            drawn = [
                a
                for a in data.annotations
                if not is_renewed(a, margins is not None) and role_of(a, size) is not Role.FIELD
            ]
            drawn += [*(margins or ()), *scores.hotspots()]
            wholes = [
                Annotation(
                    area, name=WHOLE + f", z={p.z}, t={p.t}" * (len(scores.ground) > 1), plane=p
                )
                for p, area in scores.ground.items()
            ]
            regions = [
                RegionScores(*pair)
                for pair in zip(wholes + drawn, scores.of(wholes + drawn), strict=True)
                if pair[1]
            ]
            flags += class_flags(
                dict.fromkeys(record.runs.classes, 0) | scores.cells.class_counts()
            )
            if any(step.get("unconfirmed") for step in record.runs.steps.values()):
                flags.append(
                    "Unconfirmed: its classes rest on proposed thresholds that no person has "
                    "checked."
                )
            pictures: dict[str, Any] = {}
            if slide and regions:
                shown = SlidePictures(slide, data, scores, {**COLOURS, **self.project.classes()})
                flags += shown.flags()
                outlines = [region.annotation for region in regions[len(wholes) :]]
                if self.images <= _MAPS_UP_TO:
                    pictures = {"thumbnail": shown.thumbnail(outlines), "maps": shown.maps()}
                if self.images <= _CLOSE_UPS_UP_TO and data.detections:
                    pictures |= shown.close_ups(outlines)
            checked = checked_fields(data, record, scores, size)
        if not regions:
            return None
        return ImageReport(
            label,
            dict(image.metadata),
            regions,
            checked,
            list(corrected([checked])),
            flags,
            dict(record.runs.steps),
            pictures,
        )


_COLUMNS = (
    "image",
    "region",
    "region_id",
    "region_class",
    "reviewed",
    "kind",
    "class",
    "score",
    "value",
    "denominator",
    "low",
    "high",
    "flags",
)


def _require_ours(table: Path) -> None:
    if exists(table):
        with table.open("rb") as file:
            if ",".join(_COLUMNS[:4]).encode() not in file.readline(1000):
                raise QpcellsError(
                    f"The report's table would replace {table}. Give --out another name."
                )


def _tidy(result: ReportResult) -> bytes:
    keys = sorted({key for image in result.images for key in image.metadata})

    def corrections(estimates: list[tuple[str, float, Estimate]]) -> Iterator[list]:
        for name, _, e in estimates:
            yield [
                WHOLE,
                "",
                "",
                "",
                "corrected density",
                name,
                f"{name} per mm^2, corrected",
                e.density,
                e.fields,
                e.low,
                e.high,
            ]

    def rows() -> Iterator[list]:
        for image in result.images:
            own = [
                [
                    r.label,
                    str(r.annotation.id or ""),
                    r.annotation.class_name,
                    r.reviewed,
                    s.kind,
                    s.class_name,
                    s.name,
                    s.value,
                    s.denominator,
                    None,
                    None,
                ]
                for r in image.regions
                for s in r.scores
            ]
            rest = [
                "; ".join(flag.partition(":")[0] for flag in image.flags if ":" in flag),
                *(image.metadata.get(key, "") for key in keys),
            ]
            yield from ([image.name, *row, *rest] for row in (*own, *corrections(image.corrected)))
        if len(result.images) > 1:
            yield from (
                ["All images", *row, *[""] * (1 + len(keys))]
                for row in corrections(result.corrected)
            )

    text = io.StringIO()
    header = [*_COLUMNS, *(f"{key} (image)" if key.casefold() in _COLUMNS else key for key in keys)]
    csv.writer(text, lineterminator="\n").writerows(
        [
            as_text(cell)
            if isinstance(cell, str)
            else f"{cell:.8g}"
            if isinstance(cell, float)
            else cell
            for cell in row
        ]
        for row in (header, *rows())
    )
    return text.getvalue().encode("utf-8-sig", errors="replace")
