"""Choose an image's scale, type, model and measurements, and refuse what would go wrong."""

from dataclasses import dataclass, field

from qpcells.core.classes import NUCLEUS
from qpcells.core.errors import QpcellsError
from qpcells.core.images import Description, ImageEntry, ImageType, PixelSize
from qpcells.core.stains import H_AND_E, H_DAB, Stains
from qpcells.inference.looks import Translation
from qpcells.inference.scope import Selection
from qpcells.inference.signals import ChannelRequest
from qpcells.markers.ihc import USUAL_THRESHOLDS, Call, Marker, is_call
from qpcells.models.store import LEAST_PPV, LYMPHOCYTES, Model, shipped_model
from qpcells.projects.qpdata.document import DataFile
from qpcells.slides.overview import Looks


@dataclass(frozen=True)
class Request:
    """What the user asked for. None means that it is chosen for each image."""

    selection: Selection = field(default_factory=Selection)
    model: Model | None = None
    image_type: ImageType | None = None
    pixel_size: PixelSize | None = None
    workers: int = 1
    marker: str | None = None
    compartment: str | None = None
    dab_thresholds: tuple[float, ...] = ()
    h_score: bool = False
    channels: ChannelRequest = field(default_factory=ChannelRequest)
    expansion_um: float | None = None
    least_ppv: float = LEAST_PPV
    translation: Translation | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.least_ppv <= 1:
            raise QpcellsError(
                f"--min-ppv {self.least_ppv:g} is not between 0 and 1. The usual one is 0.3."
            )
        if self.dab_thresholds:
            Call(thresholds=self.dab_thresholds)
        if self.expansion_um is not None and not 0 <= self.expansion_um <= 30:
            raise QpcellsError(
                f"--expansion {self.expansion_um:g} is not between 0 and 30 µm. The usual one is "
                "2 to 5."
            )

    @property
    def wants_call(self) -> bool:
        return bool(self.compartment or self.dab_thresholds or self.h_score)


def choose_pixel_size(
    image: ImageEntry, seen: Description, given: PixelSize | None
) -> tuple[PixelSize, str]:
    """Return the pixel size and where it came from."""
    size = seen.pixel_size
    source = "the project" if image.description and image.description.pixel_size else "the slide"
    if size and size.believable:
        return size, source
    if given:
        return given, "--pixel-size"
    fault = (
        f"Its pixel size in {source}, {size.mean_um:.4g} µm, cannot be right"
        if size
        else "It has no pixel size"
    )
    raise QpcellsError(f"{fault}. Set it in QuPath's Image tab, or pass --pixel-size.")


def choose_type(
    request: Request, data: DataFile, seen: Description, looks: Looks, marker: Marker | None = None
) -> tuple[ImageType | None, str]:
    """Return the image type, None if unsure, and where it came from."""
    if request.image_type:
        return request.image_type, "--type"
    if data.type_constant != "UNSET":
        return data.image_type, "the project"
    if not seen.is_colour:
        return ImageType.FLUORESCENCE, "its channels"
    judged = looks.image_type()
    if judged is None and marker:
        return ImageType.IHC, "its marker"
    return judged, "its colours"


def choose_model(
    request: Request,
    image_type: ImageType | None,
    source: str,
    seen: Description,
    looks: Looks,
    marker: Marker | None = None,
) -> Model:
    if request.model:
        model = request.model
    elif image_type:
        lymphocytes = bool(marker and marker.of_lymphocytes and not request.wants_call)
        model = shipped_model(image_type, lymphocytes)
    else:
        raise QpcellsError(
            f"Going by {source}, it is not clearly H&E, IHC or fluorescence. Set the image type "
            "in QuPath, or pass --type he, ihc or fluorescence."
        )
    if model.card.stain == ImageType.FLUORESCENCE:
        if seen.is_colour and looks.brightfield():
            raise QpcellsError(
                f"It is a colour image on bright glass, but {model.card.name} needs nuclei that "
                "glow on black. Set its image type in QuPath, or leave it out with --image."
            )
    elif not seen.is_colour or image_type is ImageType.FLUORESCENCE or looks.fluorescent():
        what = (
            "a fluorescence image"
            if seen.is_colour
            else f"{len(seen.channels)} channel(s) of {seen.dtype}, as in fluorescence"
        )
        raise QpcellsError(
            f"It is {what}, but {model.card.name} needs 8-bit colour on bright glass. "
            "Leave it out with --image, or pass --type fluorescence and no --model."
        )
    return model


def choose_call(request: Request, model: Model, marker: Marker | None) -> tuple[Call | None, str]:
    """Return how an IHC image's DAB is called, or what to tell the user if it is not."""
    classes, nuclear = list(model.card.classes), bool(marker and marker.nuclear)
    if model.card.finds == LYMPHOCYTES or any(map(is_call, classes)):
        unused = f"{model.card.name} decides which cells are stained, so no DAB threshold is used."
        return None, unused if request.wants_call else ""
    if not (request.wants_call or classes == [NUCLEUS]):
        return None, ""
    if request.compartment or nuclear:
        return Call(
            request.compartment or "Nucleus",
            request.dab_thresholds or USUAL_THRESHOLDS[: 3 if request.h_score else 1],
        ), ""
    known = (
        f"{marker.name} is not known as a nuclear marker" if marker else "Its marker is not known"
    )
    return None, (
        f"{known}, so DAB is measured but no cell is called Positive or Negative. For that, pass "
        f"{'' if marker else '--marker, or '}--compartment nucleus, cytoplasm, membrane or cell."
    )


def choose_stains(data: DataFile, image_type: ImageType | None) -> Stains:
    """Take the image's own stain vectors, unless they are for another type."""
    if data.stains and data.stains.usable and data.image_type in (None, image_type):
        return data.stains
    return H_DAB if image_type is ImageType.IHC else H_AND_E
