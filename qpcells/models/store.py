"""The model file: one safetensors file whose metadata is the model's card."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from safetensors import SafetensorError, safe_open

from qpcells.core.classes import NUCLEUS
from qpcells.core.errors import QpcellsError
from qpcells.core.files import write_whole
from qpcells.core.images import ImageType
from qpcells.core.objects import SAME_NUCLEUS_UM, Colour
from qpcells.models.mesmer.environment import is_saved_model

if TYPE_CHECKING:
    from torch import nn

    from qpcells.models.finding import Finder

FORMAT_VERSION = 2
"""Version 1 had no `finds`, and only the compact and ResNet recipes."""
MODEL_SUFFIX = ".safetensors"
SHIPPED_FOLDER = Path(__file__).with_name("weights")
NUCLEI, LYMPHOCYTES = "nuclei", "lymphocytes"
MESMER = "mesmer"
POINT_RECIPES = ("unet", "fcn", "yollo", "lsm")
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

    @property
    def colours(self) -> dict[str, Colour]:
        return {name: (red, green, blue) for name, (red, green, blue) in self.classes.items()}

    def inherited_data(self) -> list[dict[str, Any]]:
        """Return this model's data as one that starts from it must list them."""
        return [
            {**row, "dataset": f"{row['dataset']}, through {self.name}"}
            for row in self.training_data
        ]

    def __post_init__(self) -> None:
        colours = [bytes(colour) for colour in self.classes.values()]
        numbers = [self.pixel_size_um, *self.thresholds.values()]
        if {len(colour) for colour in colours} != {3} or not all(0 < n < 100 for n in numbers):
            raise ValueError("a model card needs classes with colours, a scale and thresholds")
        if self.recipe in ("compact", *POINT_RECIPES) and "detection" not in self.thresholds:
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
        return self.card.recipe in ("compact", MESMER, *POINT_RECIPES)

    def finder(self) -> "Finder":
        """Load a model that `finds_cells`."""
        return cast("Finder", self.network())

    def network(self) -> "nn.Module":
        """Load the weights into a network, unfolded."""
        from safetensors.torch import load_file

        from qpcells.models.compact.network import CompactNetwork
        from qpcells.models.points import NETWORKS
        from qpcells.models.resnet import PatchResNet

        if self.card.recipe == MESMER:
            raise QpcellsError(
                "Mesmer runs only in `qpcells infer`. To score it, run that, then `qpcells "
                "evaluate` with no --model."
            )
        network: nn.Module
        try:
            if self.card.recipe in NETWORKS:
                network = NETWORKS[self.card.recipe](**self.card.network)
            else:
                kind = CompactNetwork if self.finds_cells else PatchResNet
                network = kind(len(self.card.classes), **self.card.network)
            network.load_state_dict(load_file(self.path))
        except (SafetensorError, RuntimeError, TypeError, ValueError) as error:
            raise _damaged(self.path, "its weights do not fit its network") from error
        if not all(weights.isfinite().all() for weights in network.state_dict().values()):
            raise _damaged(self.path, "some of its weights are not numbers")
        return network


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


def save_model(path: Path, card: ModelCard, network: "nn.Module") -> None:
    """Write a model file, with kernels in half precision."""
    from safetensors.torch import save

    weights = {
        name: (tensor.half() if tensor.ndim == 4 else tensor).contiguous().cpu()
        for name, tensor in network.state_dict().items()
    }
    metadata = json.dumps({"format_version": FORMAT_VERSION, **asdict(card)})
    write_whole(path, save(weights, {_METADATA_KEY: metadata}))


def require_classifier(model: Model) -> None:
    if len(model.card.classes) < 2:
        raise QpcellsError(
            f"{model.card.name} finds cells but has only one class, so it cannot classify them. "
            "Use "
            "it with `qpcells infer`."
        )
