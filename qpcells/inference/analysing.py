"""Carry out one image's plan, from tiles to finished cells."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from qpcells.core.cells import Cells
from qpcells.core.files import scratch_file
from qpcells.core.stains import Stains
from qpcells.inference.growing import Grower
from qpcells.inference.planning import ImagePlan
from qpcells.inference.scanning import Scanner
from qpcells.inference.signals import Channels
from qpcells.inference.tiling import cover, default_tile_px
from qpcells.slides.fluorescence import NuclearSignal
from qpcells.slides.slide import Slide

if TYPE_CHECKING:
    from qpcells.inference.detector import Detector


def analyse(
    plan: ImagePlan,
    slide: Slide,
    detector: "Detector",
    workers: int,
    tile_px: int | None,
    scratch_folder: Path,
) -> Iterator[tuple[float, Cells | None]]:
    """Yield each share of the work as it is done, with any cells that it finished."""
    from qpcells.inference.detector import GPU_BATCH

    slide.use_pixel_size(plan.pixel_size)
    scale, signals = slide.scale(plan.model.card.pixel_size_um), plan.signals
    on_cpu = detector.device.where.type == "cpu"
    usual_px = default_tile_px(detector.device.dtype.itemsize, workers)
    tile_px = tile_px or min(usual_px, detector.largest_tile_px or usual_px)
    tiles = [
        t
        for plane, area in plan.areas.items()
        for t in cover(area, plane, scale, tile_px, trim=on_cpu)
    ]
    samples = sum(tile.width * tile.height for tile in tiles)
    shares = [tile.width * tile.height / samples for tile in tiles]

    pixels = (
        NuclearSignal(slide, signals.nuclear, brightness=plan.brightness)
        if isinstance(signals, Channels)
        else slide
    )
    read = (
        pixels.shares
        if isinstance(pixels, NuclearSignal) and detector.takes_floats
        else pixels.read
    )
    if plan.translation:
        read = plan.translation.of(slide, plan.image.metadata, detector.device)
    stains = signals if isinstance(signals, Stains) else None
    scanner = Scanner(
        read,
        scale,
        plan.pixel_size,
        detector,
        plan.model_classes,
        stains if plan.expansion_um is None else None,
        slide.read if plan.translation else None,
    )
    # Threads that wait for a GPU use no core, so a batch's worth more keep both busy.
    found = scanner.scan(tiles, workers + (0 if on_cpu else GPU_BATCH))
    with scratch_file(scratch_folder) as scratch:
        if plan.expansion_um is not None:
            grower, shares = (
                Grower(slide, signals, plan.expansion_um, scratch),
                [s / 2 for s in shares],
            )
            for nuclei, share in zip(found, shares, strict=True):
                grower.add(nuclei)
                yield share, None
            found = grower.cells(workers)
        for cells, share in zip(found, shares, strict=True):
            yield share, plan.call.apply(cells, stains) if plan.call and stains else cells
