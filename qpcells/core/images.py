"""An image's description: where its pixels are, and how QuPath presents them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from qpcells.core.errors import QpcellsError
from qpcells.core.objects import Colour, Plane

PIXEL_SIZE_RANGE_UM = (0.05, 2.5)
"""Anything outside is a default such as 72 dpi, or too coarse to show nuclei."""

OPENSLIDE = "qupath.lib.images.servers.openslide.OpenslideServerBuilder"
BIOFORMATS = "qupath.lib.images.servers.bioformats.BioFormatsServerBuilder"
IMAGEJ = "qupath.imagej.images.servers.ImageJServerBuilder"


class ImageType(StrEnum):
    HE = "he"
    IHC = "ihc"
    FLUORESCENCE = "fluorescence"

    @classmethod
    def parse(cls, text: str) -> ImageType:
        try:
            return cls(text.lower().replace("&", ""))
        except ValueError:
            raise QpcellsError(f"There is no image type '{text}'. Use {', '.join(cls)}.") from None

    @property
    def label(self) -> str:
        return {"he": "H&E", "ihc": "IHC"}.get(self.value, self.value)


class PixelSize(NamedTuple):
    width_um: float
    height_um: float

    @property
    def mean_um(self) -> float:
        return (self.width_um + self.height_um) / 2

    @property
    def believable(self) -> bool:
        return all(PIXEL_SIZE_RANGE_UM[0] <= side <= PIXEL_SIZE_RANGE_UM[1] for side in self)

    @classmethod
    def given(cls, size_um: float) -> PixelSize:
        """Check a size that the user typed."""
        size = cls(size_um, size_um)
        if not size.believable:
            low, high = PIXEL_SIZE_RANGE_UM
            raise QpcellsError(
                f"A pixel size of {size_um:g} µm is outside {low} to {high} µm. "
                "Give it in micrometres: about 0.25 for a 40x scan and 0.5 for 20x."
            )
        return size


class Level(NamedTuple):
    downsample: float
    width: int
    height: int


@dataclass(frozen=True)
class Description:
    """The size and kind of an image's pixels."""

    width: int
    height: int
    pixel_size: PixelSize | None = None
    is_rgb: bool = True
    channels: tuple[str, ...] = ("Red", "Green", "Blue")
    channel_colours: tuple[Colour | None, ...] = ()
    """Those that the slide's file gives, if any."""
    dtype: str = "uint8"
    size_z: int = 1
    size_t: int = 1
    levels: tuple[Level, ...] = ()
    magnification: float | None = None

    @property
    def default_plane(self) -> Plane:
        """QuPath opens a stack at its middle slice."""
        return Plane(z=self.size_z // 2)

    @property
    def is_colour(self) -> bool:
        """Whether it can be read as 8-bit RGB, though it may be stored as three channels."""
        return self.dtype == "uint8" and (self.is_rgb or len(self.channels) == 3)

    def wrapped(self, builder: Mapping[str, Any]) -> Description:
        """Return how the image looks through one of QuPath's wrapping servers."""
        kind = builder.get("builderType")
        if kind == "cropped":
            region = builder["region"]
            return replace(self, width=int(region["width"]), height=int(region["height"]))
        if kind == "rotated" and builder.get("rotation") in ("ROTATE_90", "ROTATE_270"):
            size = self.pixel_size and PixelSize(*reversed(self.pixel_size))
            return replace(self, width=self.height, height=self.width, pixel_size=size)
        return self


@dataclass(frozen=True)
class Scene:
    """An image in a slide file, with the reader and arguments under which QuPath sees it so."""

    path: Path
    name: str
    provider: str
    args: tuple[str, ...]
    description: Description
    obstacle: str | None = None
    """Why QuPath cannot show it, though we can read it, and the remedy."""
    whole: str | None = None
    """Names the slide, if it may be spread over several files, each of which opens all of it."""


@dataclass(frozen=True)
class ImageEntry:
    """One image of a project."""

    id: int
    name: str
    builder: Mapping[str, Any]
    """QuPath's recipe for opening it, as it stands in the project file."""
    description: Description | None = None
    """What the project stores, which wins over the slide's own header."""
    metadata: Mapping[str, str] = field(default_factory=dict)

    def builders(self) -> list[Mapping[str, Any]]:
        """Return the recipe's wrappers from the outside in; the last one names the file."""
        chain = [self.builder]
        while isinstance(inner := chain[-1].get("builder"), dict):
            chain.append(inner)
        return chain
