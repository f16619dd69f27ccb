"""Carry out one image's plan, from tiles to finished cells."""

import logging
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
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


@dataclass(frozen=True)
class _Passes:
    """Every tile is searched. If cells are to grow, every tile is then visited again."""

    plan: ImagePlan
    tiles: Sequence[Tile]
    crew: Crew
    blocks: Blocks
    advanced: Callable[[float], None]

    @cached_property
    def _found(self) -> list[str]:
        return ["_".join(map(str, (*tile.plane, *tile[1:]))) for tile in self.tiles]

    @contextmanager
    def started(self) -> Iterator[Callable[[], Found]]:
        with ExitStack() as first:
            search = self._pass(self._found, Analyst.find, lambda at: (self.tiles[at],))
            collect = first.enter_context(search)

            def finish() -> Found:
                with first:
                    collect()
                expansion_um = self.plan.expansion_um
                names = self._found if expansion_um is None else self._grow(expansion_um)
                return Found(self.blocks, names)

            yield finish

    def _grow(self, expansion_um: float) -> list[str]:
        found, blocks = self._found, self.blocks
        # A cell's outline depends on which tiles lie around its own.
        layout = zlib.crc32(" ".join(found).encode())
        grown = [f"{name}_grown_{layout}" for name in found]
        neighbours = Neighbours(
            [tile.plane for tile in self.tiles],
            lambda at: blocks.outlines(found[at]),
            expansion_um / min(self.plan.pixel_size) + 1,
        )
        with self._pass(
            grown, Analyst.grow, lambda at: (blocks.cells(found[at]), neighbours.around(at))
        ) as collect:
            collect()
        return grown

    @contextmanager
    def _pass(
        self, names: Sequence[str], step: Callable, arguments: Callable[[int], tuple]
    ) -> Iterator[Callable[[], None]]:
        """Start on the blocks that are missing, and yield a function that stores them all."""
        samples = {n: t.width * t.height for n, t in zip(names, self.tiles, strict=True)}
        total = sum(samples.values()) * (1 if self.plan.expansion_um is None else 2)
        if done := set(filter(self.blocks.has, names)):
            log.warning(
                "%s: An earlier run had finished %d of %d tiles.",
                self.plan.label,
                len(done),
                len(names),
            )
            self.advanced(sum(samples[name] for name in done) / total)
        jobs = (Job(n, step, arguments(at)) for at, n in enumerate(names) if n not in done)
        with self.crew.start(jobs) as results:

            def collect() -> None:
                for name, packed in results:
                    self.blocks.put(name, packed)
                    self.advanced(samples[name] / total)

            yield collect


@contextmanager
def analysing(
    plan: ImagePlan,
    slide: Slide,
    pool: Pool,
    tile_px: int | None,
    project_folder: Path,
    advanced: Callable[[float], None],
) -> Iterator[Callable[[], Found]]:
    """Start to find the cells, and yield a function that waits for them all.

    They stay on disk for another run unless the block ends well. `advanced` gets each share of
    the work as it is done.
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
        with _Passes(plan, tiles, crew, blocks, advanced).started() as finish:
            yield finish
