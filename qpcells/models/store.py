"""The model file: one safetensors file whose metadata is the model's card."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from safetensors import SafetensorError, safe_open

from qpcells.core.classes import NUCLEUS, class_parts
from qpcells.core.errors import QpcellsError
from qpcells.core.files import write_whole
from qpcells.core.images import ImageType
from qpcells.core.objects import SAME_NUCLEUS_UM, Colour
from qpcells.models.mesmer.environment import is_saved_model

if TYPE_CHECKING:
    from torch import Tensor, nn

    from qpcells.models.cyclegan import Generator
    from qpcells.models.finding import Finder

FORMAT_VERSION = 2
"""Version 1 had no `finds`, `ppv` or `channels`, and only the compact and ResNet recipes."""
MODEL_SUFFIX = ".safetensors"
SHIPPED_FOLDER = Path(__file__).with_name("weights")
NUCLEI, LYMPHOCYTES = "nuclei", "lymphocytes"
MESMER, CYCLEGAN = "mesmer", "cyclegan"
HOVERNET_RECIPES = ("hovernet", "hovernet-fast", "hovernet-narrow")
LEAST_PPV = 0.3
"""Below this, Remedios et al. took a class as not learned."""
POINT_RECIPES = ("unet", "fcn", "yollo", "lsm")
_OUR_FINDERS = ("compact", *POINT_RECIPES, *HOVERNET_RECIPES)
_FOREIGN_SUFFIXES = (".tar", ".pth", ".pt")
_METADATA_KEY = "qpcells"


def pairing_radius_um(finds: str) -> float:
    """How far a detection may lie from its label. Lymphocytes get their paper's distance."""
    return 4 if finds == LYMPHOCYTES else SAME_NUCLEUS_UM


@dataclass(frozen=True)
class ModelCard:
    """What a model does, what it learned from, and how well it did on validation data."""

    name: str
    recipe: str
    stain: str
    """`he`, `ihc` or `fluorescence`."""
    pixel_size_um: float
    classes: dict[str, list[int]]
    """Each class's QuPath name and RGB colour, in the network's order."""
    network: dict[str, Any]
    tissue: str
    licence: str
    thresholds: dict[str, float]
    training_data: list[dict[str, Any]] = field(default_factory=list)
    training: dict[str, Any] = field(default_factory=dict)
    validation: dict[str, dict[str, float]] = field(default_factory=dict)
    finds: str = NUCLEI
    """All nuclei, or only the cells that a stain marks, as CD3 does lymphocytes."""
    ppv: dict[str, float] = field(default_factory=dict)
    """For each class that was validated, the share of its predictions that were right."""
    channels: list[str] = field(default_factory=list)
    """What a CycleGAN for fluorescence takes, in order."""

    def reported(self, least_ppv: float) -> list[str]:
        """Return the classes, each that was not learned as its parent, if it has one."""
        weak = {name for name, ppv in self.ppv.items() if ppv < least_ppv}
        return [
            ": ".join(class_parts(name)[:-1]) if name in weak else name for name in self.classes
        ]

    def fallbacks(self, least_ppv: float) -> Iterator[str]:
        for name, shown in zip(self.classes, self.reported(least_ppv), strict=True):
            if shown != name:
                yield (
                    f"{name} has a PPV of only {self.ppv[name]:.2f} in validation, so it is "
                    f"reported as {shown or 'unclassified'}. --min-ppv 0 keeps it."
                )

    @property
    def colours(self) -> dict[str, Colour]:
        return {name: (red, green, blue) for name, (red, green, blue) in self.classes.items()}

    def summary(self) -> dict[str, Any]:
        """Return the card without the course of its training."""
        return {name: value for name, value in asdict(self).items() if name != "training"}

    def inherited_data(self) -> list[dict[str, Any]]:
        """Return this model's data as one that starts from it must list them."""
        return [
            {**row, "dataset": f"{row['dataset']}, through {self.name}"}
            for row in self.training_data
        ]

    def __post_init__(self) -> None:
        colours = [bytes(colour) for colour in self.classes.values()]
        numbers = [self.pixel_size_um, *self.thresholds.values()]
        coloured = {len(colour) for colour in colours} == {3} or self.recipe == CYCLEGAN
        if not all(0 <= ppv <= 1 for ppv in self.ppv.values()):
            raise ValueError("a PPV is a share")
        if not coloured or not all(0 < n < 100 for n in numbers):
            raise ValueError("a model card needs classes with colours, a scale and thresholds")
        if self.recipe in _OUR_FINDERS and "detection" not in self.thresholds:
            raise ValueError("a detector needs a threshold")


_MESMER_CARD = ModelCard(
    name=MESMER,
    recipe=MESMER,
    stain="fluorescence",
    pixel_size_um=0.5,
    classes={NUCLEUS: [0, 170, 80]},
    network={},
    tissue="TissueNet, by Greenwald et al. 2022",
    licence="non-commercial academic use only, as deepcell demands",
    thresholds={},
)


@dataclass(frozen=True)
class Model:
    """A model file. Opening one reads only its card."""

    path: Path
    card: ModelCard

    @property
    def finds_cells(self) -> bool:
        """The other models only classify cells that were found already."""
        return self.card.recipe in (*_OUR_FINDERS, MESMER)

    def finder(self) -> Finder:
        """Load a model that `finds_cells`."""
        return cast("Finder", self.network())

    def generator(self) -> Generator:
        """Load a CycleGAN's generator, for inference."""
        return cast("Generator", self.network()).for_inference()

    @property
    def is_foreign(self) -> bool:
        return self.path.suffix.lower() in _FOREIGN_SUFFIXES and not _is_safetensors(self.path)

    def weights(self) -> dict[str, Tensor]:
        from safetensors.torch import load_file

        from qpcells.models.foreign import read_weights

        if self.card.recipe == MESMER:
            raise QpcellsError(
                "Mesmer runs only in `qpcells infer`. To score it, run that, then `qpcells "
                "evaluate` with no --model."
            )
        try:
            weights = read_weights(self.path) if self.is_foreign else load_file(self.path)
        except SafetensorError as error:
            raise _damaged(self.path, "it is cut short") from error
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise _damaged(self.path, "some of its weights are not numbers")
        return weights

    def network(self) -> nn.Module:
        """Load the weights into a network, unfolded."""
        from qpcells.models.building import build

        weights = self.weights()
        try:
            network = build(self.card.recipe, len(self.card.classes), self.card.network)
            if self.is_foreign and "log_prior" in network.state_dict():
                weights["log_prior"] = network.get_buffer("log_prior")
            network.load_state_dict(weights)
        except (RuntimeError, TypeError, ValueError, KeyError) as error:
            raise _damaged(self.path, "its weights do not fit its network") from error
        return network


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def _damaged(path: Path, cause: str) -> QpcellsError:
    return QpcellsError(
        f"{path} is not a usable qpcells model: {cause}. "
        "Copy it again, or choose one that `qpcells models` lists."
    )


def list_models(name_or_path: str | os.PathLike[str] | None = None) -> list[Model]:
    """Return the models that come with qpcells, or just the one that is named."""
    if name_or_path:
        return [open_model(name_or_path)]
    return [open_model(path) for path in sorted(SHIPPED_FOLDER.glob(f"*{MODEL_SUFFIX}"))]


def shipped_model(stain: ImageType, lymphocytes: bool = False) -> Model:
    """Return the default model for a stain; with `lymphocytes`, for CD3 or CD8 if it is IHC."""
    ihc = "ihc-lymphocytes" if lymphocytes else "ihc-nuclei"
    return open_model({ImageType.HE: "he-nuclei", ImageType.IHC: ihc}.get(stain, "fluo-nuclei"))


def open_model(name_or_path: str | os.PathLike[str]) -> Model:
    """Open a shipped model by its name, or a model file."""
    shipped = {path.stem: path for path in SHIPPED_FOLDER.glob(f"*{MODEL_SUFFIX}")}
    path = shipped.get(str(name_or_path).lower(), Path(name_or_path))
    if str(name_or_path).lower() == MESMER or is_saved_model(path):
        return Model(path, _MESMER_CARD)
    if not path.is_file() and not path.suffix and path.name:
        path = path.with_suffix(MODEL_SUFFIX)
    if not path.is_file():
        raise QpcellsError(
            f"There is no model '{name_or_path}'. "
            f"Give a model file, or one of: {', '.join([*sorted(shipped), MESMER])}."
        )
    if path.suffix.lower() in _FOREIGN_SUFFIXES and not _is_safetensors(path):
        from qpcells.models.foreign import describe  # this needs PyTorch, which is slow to import

        return Model(path, ModelCard(**describe(path)))
    try:
        with safe_open(path, framework="numpy") as file:
            fields = json.loads((file.metadata() or {})[_METADATA_KEY])
        if fields.pop("format_version") > FORMAT_VERSION:
            raise QpcellsError(f"{path} was made by a newer qpcells. Upgrade qpcells to use it.")
        return Model(path, ModelCard(**fields))
    except (SafetensorError, OSError) as error:
        raise _damaged(path, "it is cut short or is not a safetensors file") from error
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(path, "it has no readable model card") from error


def save_model(path: Path, card: ModelCard, network: nn.Module) -> None:
    """Write a model file, with kernels in half precision."""
    from safetensors.torch import save

    weights = {
        name: (tensor.half() if tensor.ndim == 4 else tensor).contiguous().cpu()
        for name, tensor in network.state_dict().items()
    }
    metadata = json.dumps({"format_version": FORMAT_VERSION, **asdict(card)})
    write_whole(path, save(weights, {_METADATA_KEY: metadata}))


def require_classifier(model: Model) -> None:
    if model.card.recipe == CYCLEGAN:
        raise QpcellsError(
            f"{model.path} translates stains. Pass it to `qpcells stain`, or as --translate."
        )
    if len(model.card.classes) < 2:
        raise QpcellsError(
            f"{model.card.name} finds cells but has only one class, so it cannot classify them. "
            "Use "
            "it with `qpcells infer`."
        )
