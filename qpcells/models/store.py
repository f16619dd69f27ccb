"""The model file: one safetensors file whose metadata is the model's card."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from qpcells.core.errors import QpcellsError
from qpcells.core.files import write_whole
from qpcells.core.objects import Colour

if TYPE_CHECKING:
    from torch import nn

FORMAT_VERSION = 1
MODEL_SUFFIX = ".safetensors"
SHIPPED_FOLDER = Path(__file__).with_name("weights")
_METADATA_KEY = "qpcells"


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

    @property
    def colours(self) -> dict[str, Colour]:
        return {name: (red, green, blue) for name, (red, green, blue) in self.classes.items()}

    def __post_init__(self) -> None:
        colours = [bytes(colour) for colour in self.classes.values()]
        numbers = [self.pixel_size_um, *self.thresholds.values()]
        if {len(colour) for colour in colours} != {3} or not all(0 < n < 100 for n in numbers):
            raise ValueError("a model card needs classes with colours, a scale and thresholds")
        if self.recipe == "compact" and "detection" not in self.thresholds:
            raise ValueError("a detector needs a threshold")


@dataclass(frozen=True)
class Model:
    """A model file. Opening one reads only its card."""

    path: Path
    card: ModelCard

    @property
    def finds_cells(self) -> bool:
        """The other models only classify cells that were found already."""
        return self.card.recipe == "compact"

    def network(self) -> "nn.Module":
        """Load the weights into a network, unfolded."""
        from safetensors.torch import load_file

        from qpcells.models.compact.network import CompactNetwork
        from qpcells.models.resnet import PatchResNet

        try:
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


def open_model(name_or_path: str | os.PathLike[str]) -> Model:
    """Open a shipped model by its name, or a model file."""
    shipped = {path.stem: path for path in SHIPPED_FOLDER.glob(f"*{MODEL_SUFFIX}")}
    path = shipped.get(str(name_or_path).lower(), Path(name_or_path))
    if not path.is_file() and not path.suffix and path.name:
        path = path.with_suffix(MODEL_SUFFIX)
    if not path.is_file():
        raise QpcellsError(
            f"There is no model '{name_or_path}'. "
            f"Give a model file, or one of: {', '.join(sorted(shipped))}."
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
