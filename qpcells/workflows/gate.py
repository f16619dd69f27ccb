"""`qpcells gate`."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qpcells.core.cells import GATE_RULE
from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, explained_write, scratch_file
from qpcells.core.images import ImageEntry, PixelSize
from qpcells.core.regions import USUAL_PIXEL
from qpcells.core.threads import usable_cores
from qpcells.inference import gating
from qpcells.inference.choosing import choose_pixel_size
from qpcells.inference.gating import SetGate
from qpcells.inference.measuring import measure_cells
from qpcells.inference.signals import ChannelRequest, Channels
from qpcells.markers.ihc import parse_compartment
from qpcells.markers.names import distinct
from qpcells.markers.panel import choose_gates, match_panel
from qpcells.markers.rules import Rules, read_rules
from qpcells.markers.thresholds import (
    Threshold,
    append_proposals,
    read_classifiers,
    read_thresholds,
)
from qpcells.projects.backends import BackendChoice
from qpcells.projects.locating import SlideFinder
from qpcells.projects.project import PathLike, Project
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.saving import Change, require_writable
from qpcells.projects.updating import Update
from qpcells.reports.pages import write_gating
from qpcells.slides.slide import Slide
from qpcells.workflows.common import Failures, listed, log
from qpcells.workflows.existing import chosen_cells, write_update
from qpcells.workflows.gate_pages import gate_views
from qpcells.workflows.opening import open_image

FOLDER, TABLE_NAME = "gating", "thresholds.csv"


@dataclass(frozen=True)
class GatedImage:
    name: str
    rules: Rules
    """Those that its panel allows."""
    gates: list[SetGate]
    decided: dict[int, int]
    """How many cells each rule decided, by its number."""
    page: Path
    kept: int = 0
    """Cells that a person corrected or reviewed, which were left so."""

    @property
    def unconfirmed(self) -> list[str]:
        """The markers whose thresholds are only proposed."""
        return [gate.marker for gate in self.gates if not gate.confirmed]


@dataclass
class GateResult:
    table: Path
    images: list[GatedImage] = field(default_factory=list)


def gate(
    project: PathLike,
    *,
    rules: PathLike = "immune",
    thresholds: PathLike | None = None,
    compartment: str | None = None,
    images: str | Iterable[str] | None = None,
    regions: str | Iterable[str] | None = None,
    slides: PathLike | Iterable[PathLike] | None = None,
    pixel_size_um: float | None = None,
    dry_run: bool = False,
    backend: str = "auto",
) -> GateResult:
    """Class existing cells by marker thresholds and rules. The arguments are those of the command.

    With no `thresholds`, the project's own table is used, and what it lacks is proposed in it.
    """
    opened, failures = Project(project), Failures()
    checked, notes = read_rules(str(rules))
    chosen = opened.select(listed(images))
    table = Path(thresholds).expanduser() if thresholds else opened.folder / FOLDER / TABLE_NAME
    classifiers = sorted((opened.folder / "classifiers" / "object_classifiers").glob("*.json"))
    stated = _by_image(opened, read_thresholds(table)) if thresholds or exists(table) else {}
    saved = _by_image(
        opened, read_classifiers(classifiers, [image.name for image in opened.images])
    )
    if not dry_run:
        require_writable(opened.path)
    for note in notes:
        log.warning(note)
    result = GateResult(table)
    with BackendChoice(backend, log.warning) as choice:
        change = Change(opened, "gate", choice.backend)
        run = _Run(
            opened,
            opened.finder(listed(slides)),
            choice,
            checked,
            table,
            may_propose=not thresholds,
            compartment=parse_compartment(compartment) if compartment else None,
            regions=listed(regions),
            pixel_size=None if pixel_size_um is None else PixelSize.given(pixel_size_um),
            dry_run=dry_run,
        )
        for image in chosen:
            own, shared = stated.get(image.id, []), stated.get(None, [])
            # What a person set outranks any proposal, and one image's own outranks what all share.
            layers = [[t for t in rows if t.confirmed] for rows in (own, shared)]
            layers += [saved.get(image.id, []), saved.get(None, []), own, shared]
            with failures.of(opened.label(image)):
                if not (done := run.decide(image, layers)):
                    continue
                gated, update = done
                if not dry_run:
                    colours = {
                        rule.name: rule.colour for rule in gated.rules.classes if rule.colour
                    }
                    written = change.edit_image(
                        image, partial(write_update, opened, image, update), colours
                    )
                    change.add_classes(colours)
                    gated = replace(gated, kept=written.kept)
                result.images.append(gated)
    if not (result.images or failures.messages):
        raise QpcellsError(
            f"{opened.path} has no cells to gate in the chosen images and regions. Run `qpcells "
            "infer` or `qpcells import` first."
        )
    return failures.checked(result)


def _by_image(
    project: Project, thresholds: Sequence[Threshold]
) -> dict[int | None, list[Threshold]]:
    """Sort thresholds by their image's ID, or None for those that hold for all."""
    found = {
        name: project.named(name, by_id=False) for name in {t.image for t in thresholds} if name
    }
    by_image: dict[int | None, list[Threshold]] = {}
    for threshold in thresholds:
        ids = [image.id for image in found[threshold.image]] if threshold.image else [None]
        if len(ids) > 1:
            raise QpcellsError(
                f"'{threshold.image}' in {threshold.source} could be {len(ids)} images. Add the "
                "ID that `qpcells info` lists, as in: name (ID 2)."
            )
        for image_id in ids:
            by_image.setdefault(image_id, []).append(threshold)
    if strangers := sorted(name for name, images in found.items() if not images):
        log.warning(
            "The project has no image '%s', so the thresholds for it are not used.",
            "', '".join(strangers[:5]),
        )
    return by_image


@dataclass
class _Run:
    project: Project
    finder: SlideFinder
    choice: BackendChoice
    rules: Rules
    table: Path
    may_propose: bool
    compartment: str | None
    regions: list[str]
    pixel_size: PixelSize | None
    dry_run: bool

    def decide(
        self, image: ImageEntry, layers: Sequence[Sequence[Threshold]]
    ) -> tuple[GatedImage, Update] | None:
        with self.project.read(image) as data, ExitStack() as resources:
            size = (image.description and image.description.pixel_size) or USUAL_PIXEL
            if not (usable := chosen_cells(data, size, self.regions)).any():
                return None
            channels, slide = gating.measured_channels(data), None
            try:
                slide = resources.enter_context(open_image(image, self.finder, self.choice))
            except QpcellsError as error:
                if not channels:
                    raise
                log.warning("%s: Its page shows no cells. %s", self.project.label(image), error)
            fresh = self._measure(image, data, slide) if slide and not channels else {}
            channels = channels or distinct(slide.description.channels if slide else ())
            rules, matched = match_panel(self.rules, channels)
            gates = choose_gates(rules, matched, channels, layers, self.compartment)
            if (missing := [g.marker for g in gates if not g.threshold]) and not self.may_propose:
                raise QpcellsError(
                    f"{self.table} has no threshold for its {', '.join(missing)}. Add the rows, or "
                    "leave out --thresholds to have them proposed."
                )
            batches = (
                [(len(usable), fresh)]
                if fresh
                else ((len(c), c.measurements) for c in data.batches())
            )
            columns = gating.gather_means(iter(batches), gates)
            rows = self._measured_rows(image, usable, columns)
            means = {marker: column[rows] for marker, column in columns.items()}
            settled = [gating.set_gate(g, means[g.marker]) for g in gates]
            update = gating.apply_rules(data.index.take(rows), means, settled, rules)
            numbers, counts = np.unique(
                update.measurements[GATE_RULE].astype(int), return_counts=True
            )
            page = self.project.folder / FOLDER / f"image-{image.id}.html"
            gated = GatedImage(
                self.project.label(image),
                rules,
                settled,
                dict(zip(numbers.tolist(), counts.tolist(), strict=True)),
                page,
            )
            if not self.dry_run:
                write_gating(
                    page, gated, gate_views(data, rows, means, settled, slide), self.table.name
                )
                proposals = [
                    Threshold(
                        self.project.label(image), g.marker, g.threshold, g.compartment, False, ""
                    )
                    for g in settled
                    if g.marker in missing
                ]
                if proposals:
                    append_proposals(self.table, proposals)
        measured = {name: column[rows] for name, column in fresh.items()}
        return gated, replace(update, measurements={**measured, **update.measurements})

    def _measure(
        self, image: ImageEntry, data: DataFile, slide: Slide
    ) -> dict[str, NDArray[np.float32]]:
        """Cells that came with no measurements, as from a label image, get them now."""
        slide.use_pixel_size(choose_pixel_size(image, slide.description, self.pixel_size)[0])
        match_panel(self.rules, distinct(slide.description.channels))
        signals = Channels.of(slide.description.channels, ChannelRequest(), need_nuclear=False)
        with explained_write(self.project.folder), scratch_file(self.project.folder) as scratch:
            return measure_cells(
                data.batches(), len(data.index), slide, signals, usable_cores(), scratch
            )

    def _measured_rows(
        self, image: ImageEntry, usable: NDArray[np.bool_], columns: gating.Columns
    ) -> NDArray[np.intp]:
        """A cell with no mean at all, as one that a person drew, cannot be judged."""
        unmeasured = usable & np.all([np.isnan(column) for column in columns.values()], axis=0)
        if 0 < (count := np.count_nonzero(unmeasured)) < np.count_nonzero(usable):
            log.warning(
                "%s: %d cell(s) have no measurements, and stay as they are. `qpcells measure` "
                "adds them.",
                self.project.label(image),
                count,
            )
            usable = usable & ~unmeasured
        return np.flatnonzero(usable)
