"""Show a slide in another look: as virtual H&E, as another site's H&E, or normalised."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from glob import escape
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists
from qpcells.core.images import Description, Level
from qpcells.core.objects import Plane
from qpcells.core.pixels import Reader, Rgb
from qpcells.core.tables import column_name
from qpcells.markers.names import distinct, family, find_marker, nuclear_channels, require_channel
from qpcells.models.store import CYCLEGAN, MODEL_SUFFIX, Model, open_model
from qpcells.slides.fluorescence import NuclearSignal
from qpcells.slides.overview import tissue_boxes
from qpcells.slides.slide import Scale, Slide
from qpcells.stains import macenko, virtual
from qpcells.stains.blending import Blend

if TYPE_CHECKING:
    from qpcells.models.cyclegan import Generator
    from qpcells.models.devices import Device

MACENKO = "macenko"
_GLASS_PX = 61  # an empty stretch of 30 µm lies outside the tissue
Read = Callable[..., NDArray]
"""Takes the arguments of `Slide.read`."""

# Lineage markers such as CD3 are left out, or the picture would give away its own labels.
_STRUCTURAL = "PanCK Vimentin SMA NaKATPase E-cadherin Actin Collagen b-catenin EpCAM Desmin AF"


class Rendered:
    """The training-free virtual H&E of a fluorescence slide."""

    def __init__(
        self, slide: Slide, nuclear: str | None = None, structural: Sequence[str] = ()
    ) -> None:
        names = distinct(slide.description.channels)
        usual = (at for at, name in enumerate(names) if is_structural(name))
        chosen = [require_channel(wanted, names) for wanted in structural] or list(usual)
        self._nuclear = NuclearSignal(slide, nuclear_channels(nuclear, names))
        self._structure, self._size = (
            [NuclearSignal(slide, [at]) for at in chosen],
            slide.description.pixel_size,
        )
        nuclei, others = (
            " + ".join(names[at] for at in part) for part in (self._nuclear.channels, chosen)
        )
        self.about = (
            f"rendered from {nuclei} as haematoxylin and {others or 'the ground around nuclei'} "
            "as eosin"
        )

    def read(self, scale: Scale, plane: Plane, left: int, top: int, width: int, height: int) -> Rgb:
        assert self._size
        sample_um = scale.step_px[0] * self._size.width_um
        margin = int(virtual.REACH_UM / sample_um) + 1
        box = left - margin, top - margin, width + 2 * margin, height + 2 * margin
        nuclear = self._nuclear.shares(scale, plane, *box)
        structure = sum((s.shares(scale, plane, *box) for s in self._structure), 0 * nuclear)
        return virtual.render(nuclear, structure, sample_um)[margin:-margin, margin:-margin].copy()


def is_structural(name: str) -> bool:
    return any(find_marker(marker, [name]) == 0 for marker in _STRUCTURAL.split()) or family(
        name
    ).startswith("collagen")


def generator_input(slide: Slide, channels: Sequence[str]) -> Read:
    """Return what a generator takes, as bytes: colours, or the named channels scaled per slide."""
    if not channels:
        if not slide.description.is_colour:
            raise QpcellsError(
                "It is fluorescence, but the translation takes colour. Use a model that was "
                "trained on this panel."
            )
        return slide.read
    names = distinct(slide.description.channels)
    signals = [NuclearSignal(slide, [require_channel(wanted, names)]) for wanted in channels]
    return lambda *where: np.stack(
        [cv2.convertScaleAbs(s.shares(*where), alpha=255) for s in signals], axis=2
    )


def generate(generator: Generator, pixels: NDArray[np.uint8], device: Device) -> Rgb:
    """Run a generator that is ready for inference on one (H, W, C) picture of any size."""
    import torch

    from qpcells.models.cyclegan import ALIGN_PX

    height, width, _ = pixels.shape
    pads = [(0, max(-side % ALIGN_PX, 4 * ALIGN_PX - side)) for side in (height, width)]
    padded = torch.from_numpy(np.pad(pixels, [*pads, (0, 0)], mode="edge"))[None].to(device.where)
    with torch.inference_mode():
        output = generator((padded / 127.5 - 1).to(device.dtype).permute(0, 3, 1, 2))[
            0, :, :height, :width
        ]
        return ((output.float() + 1) * 127.5).round().byte().permute(1, 2, 0).cpu().numpy()


class _Generated(Reader):
    """A generator's blended output, as an image at the generator's own scale."""

    def __init__(self, slide: Slide, scale: Scale, translate: Callable[..., Rgb]) -> None:
        seen = slide.description
        width, height = (
            np.ceil(np.array([seen.width, seen.height]) / scale.step_px).astype(int).tolist()
        )
        self.description = Description(width, height, levels=(Level(1.0, width, height),))
        self._blend = lru_cache(1)(
            lambda plane: Blend(partial(translate, scale, plane), width, height)
        )

    def segment_size(self, level: int) -> tuple[int, int]:
        return 256, 256

    def segment(self, level: int, plane: Plane, column: int, row: int) -> Rgb:
        left, top, seen = 256 * column, 256 * row, self.description
        return self._blend(plane).read(
            left, top, min(256, seen.width - left), min(256, seen.height - top)
        )

    def close(self) -> None:
        """Nothing is held open."""


def translated(slide: Slide, model: Model, device: Device) -> Read:
    generator = device.place(model.generator())
    read, own = generator_input(slide, model.card.channels), slide.scale(model.card.pixel_size_um)
    if model.card.network["inputs"] != (len(model.card.channels) or 3):
        raise QpcellsError(
            f"{model.path} does not name its channels. Name them with `qpcells convert --channel`."
        )

    def translate(*where: object) -> Rgb:
        pixels = read(*where)
        rgb = generate(generator, pixels, device)
        # A generator invents tissue where it is given none.
        unlit = pixels.max(axis=2) < 10 if model.card.channels else pixels.min(axis=2) > 215
        square = np.ones((_GLASS_PX, _GLASS_PX), np.uint8)
        glass = cv2.blur(cv2.erode(unlit.view(np.uint8), square).astype(np.float32), (15, 15))
        return np.asarray(
            cv2.blendLinear(np.full_like(rgb, 245), np.ascontiguousarray(rgb), glass, 1 - glass),
            np.uint8,
        )

    inner = Slide(_Generated(slide, own, translate), slide.source)

    def at_any_scale(scale: Scale, plane: Plane, *box: int) -> Rgb:
        step = (scale.step_px[0] / own.step_px[0], scale.step_px[1] / own.step_px[1])
        return inner.read(Scale(step, 0), plane, *box)

    return at_any_scale


class Translation:
    """What `--translate` names: `macenko`, a model, or the models of several sites."""

    def __init__(self, name: str | Path) -> None:
        self.name, path, self._models = (
            Path(name).name,
            Path(name).expanduser().absolute(),
            dict[str, Model](),
        )
        if str(name).lower() == MACENKO:
            return
        whole = path if path.suffix else path.with_suffix(MODEL_SUFFIX)
        family_files = (
            []
            if exists(whole)
            else sorted(path.parent.glob(f"{escape(whole.stem)}.*{MODEL_SUFFIX}"))
        )
        models = [open_model(f) for f in family_files if not re.search(r"\.step\d+$", f.stem)]
        models = [m for m in models if "only_for" in m.card.training]
        self._key = models[0].card.training["only_for"][0] if models else ""
        self._models = {column_name(m.card.training["only_for"][1]): m for m in models} or {
            "": open_model(path)
        }
        for model in self._models.values():
            if model.card.recipe != CYCLEGAN:
                raise QpcellsError(
                    f"{model.path} is a {model.card.recipe} model, which translates nothing. "
                    f"Give a cyclegan model, or {MACENKO}."
                )

    def model_for(self, metadata: Mapping[str, str]) -> Model | None:
        if not self._models:
            return None
        value = (
            {column_name(k): v for k, v in metadata.items()}.get(self._key, "") if self._key else ""
        )
        if (model := self._models.get(column_name(value))) is None:
            raise QpcellsError(
                f"Its {self._key} is '{value}', but {self.name} has models only for: "
                f"{', '.join(self._models)}. Set it with `qpcells metadata`, or train one for it."
            )
        return model

    def of(self, slide: Slide, metadata: Mapping[str, str], device: Device) -> Read:
        if model := self.model_for(metadata):
            return translated(slide, model, device)
        read = generator_input(slide, ())
        scale, plane = slide.scale(0.5), slide.description.default_plane
        patches = [read(scale, plane, *box) for box in tissue_boxes(slide, scale, 32, 192)]
        matrix = macenko.fit(np.vstack([patch.reshape(-1, 3)[::3] for patch in patches]))
        return lambda *where: macenko.apply(read(*where), matrix)
