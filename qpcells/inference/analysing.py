"""Carry out one image's plan, from tiles to finished cells."""

import logging
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from qpcells import __version__
from qpcells.inference.analyst import Abilities, Analyst, Crew, Job, Pool
from qpcells.inference.blocks import Blocks, Found, unfinished
from qpcells.inference.growing import Neighbours
from qpcells.inference.planning import ImagePlan
from qpcells.inference.tiling import Tile, cover
from qpcells.slides.slide import Slide

log = logging.getLogger("qpcells")


def _stamp(path: Path) -> tuple:
    return (path.name, path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else (path,)


def _settings(plan: ImagePlan, slide: Slide, abilities: Abilities) -> tuple:
    """Return all that a tile's cells depend on."""
    look = plan.translation and plan.translation.model_for(plan.image.metadata)
    return (
        (__version__, abilities.device),
        (plan.image.builder, _stamp(Path(slide.source)), plan.pixel_size),
        [_stamp(model.path) for model in (plan.model, look) if model],
        (plan.signals, plan.brightness, plan.call, plan.model_classes, plan.expansion_um),
        bool(plan.translation),
    )


@contextmanager
def analysed(
    plan: ImagePlan,
    slide: Slide,
    pool: Pool,
    tile_px: int | None,
    project_folder: Path,
    advanced: Callable[[float], None],
) -> Iterator[Found]:
    """Find the cells, which stay on disk for another run unless the block ends well.

    `advanced` gets each share of the work as it is done.
    """
    slide.use_pixel_size(plan.pixel_size)
    scale = slide.scale(plan.model.card.pixel_size_um)
    with (
        pool.crew(plan, slide) as crew,
        unfinished(project_folder, plan.image.id, _settings(plan, slide, crew.abilities)) as blocks,
    ):
        area_px = sum(area.area for area in plan.areas.values()) / math.prod(scale.step_px)
        tile_px, trim = tile_px or crew.abilities.tile_px(area_px), crew.abilities.on_cpu
        tiles = [
            t
            for plane, area in plan.areas.items()
            for t in cover(area, plane, scale, tile_px, trim=trim)
        ]
        yield Found(blocks, _passes(plan, tiles, crew, blocks, advanced))


def _passes(
    plan: ImagePlan,
    tiles: Sequence[Tile],
    crew: Crew,
    blocks: Blocks,
    advanced: Callable[[float], None],
) -> list[str]:
    """Return the names of the finished blocks."""
    samples = sum(t.width * t.height for t in tiles) * (1 if plan.expansion_um is None else 2)

    def run(names: Sequence[str], step: Callable, arguments: Callable[[int], tuple]) -> None:
        shares = {n: t.width * t.height / samples for n, t in zip(names, tiles, strict=True)}
        if done := set(filter(blocks.has, names)):
            log.warning(
                "%s: An earlier run had finished %d of %d tiles.", plan.label, len(done), len(names)
            )
            advanced(sum(shares[name] for name in done))
        jobs = (Job(n, step, arguments(at)) for at, n in enumerate(names) if n not in done)
        with closing(crew.do(jobs)) as results:  # type: ignore[type-var]
            for name, packed in results:
                blocks.put(name, packed)
                advanced(shares[name])

    found = ["_".join(map(str, (*tile.plane, *tile[1:]))) for tile in tiles]
    run(found, Analyst.find, lambda at: (tiles[at],))
    if plan.expansion_um is None:
        return found
    # A cell's outline depends on which tiles lie around its own.
    layout = zlib.crc32(" ".join(found).encode())
    grown = [f"{name}_grown_{layout}" for name in found]
    neighbours = Neighbours(
        [tile.plane for tile in tiles],
        lambda at: blocks.outlines(found[at]),
        plan.expansion_um / min(plan.pixel_size) + 1,
    )
    run(grown, Analyst.grow, lambda at: (blocks.cells(found[at]), neighbours.around(at)))
    return grown
