"""Other people's PyTorch checkpoints: HoVer-Net's, and those of Remedios et al.

They store neither class names nor a scale, so both are inferred, and the card says so.
"""

import json
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qpcells.core.classes import NUCLEUS, class_colour, tidy_class
from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, read_limited

_PUBLISHED = {
    "pannuke": ("Neoplastic", "Inflammatory", "Connective", "Dead", "Epithelial"),
    "monusac": ("Epithelial", "Lymphocyte", "Macrophage", "Neutrophil"),
    "consep": ("Miscellaneous", "Inflammatory", "Epithelial", "Spindle-shaped"),
}
_REMEDIOS = (
    "Immune cells: Leukocyte (other)",
    *(
        f"Immune cells: Lymphocyte: {n}"
        for n in ("B", "CD3d+ CD4- CD8- T", "Helper T", "Cytotoxic T")
    ),
    *(f"Immune cells: {name}" for name in ("Myeloid (other)", "Monocyte", "Macrophage")),
    *(f"Epithelial: {name}" for name in ("Enterocyte", "Progenitor", "Enteroendocrine")),
    *("Goblet", "Connective: Fibroblast", "Connective: Stromal (undetermined)"),
)
_UNUSED = ("upsample2x.", "model_encoder_only.")


def read_weights(path: Path) -> dict[str, Tensor]:
    """Load only tensors: a checkpoint is a pickle, which could otherwise run code."""
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, map_location="cpu", weights_only=True)
        named = {
            name.removeprefix("module."): t.float() if t.is_floating_point() else t
            for name, t in saved.get("desc", saved).items()
        }
    except Exception as error:  # unpickling fails in many ways
        raise QpcellsError(
            f"{path} is cut short, or holds more than plain weights. Save its state dict alone "
            "with "
            "torch.save, or copy it again."
        ) from error
    return {name: tensor for name, tensor in named.items() if not name.startswith(_UNUSED)}


def describe(path: Path) -> dict[str, Any]:
    """Return the fields of a model card, read from the shapes of the weights."""
    weights = read_weights(path)
    try:
        if "conv0./.weight" in weights:
            recipe, size, classes, network = _hovernet(path, weights)
        elif "layer4.1.conv2.weight" in weights and "fc.weight" in weights:
            count, norms = len(weights["fc.weight"]), {"batch_norm": "bn1.weight" in weights}
            recipe, size, network = "resnet18" + "-batchnorm" * norms["batch_norm"], 0.5, norms
            classes = list(_REMEDIOS) if count == len(_REMEDIOS) else _numbered(count)
        elif "model.10.conv_block.1.weight" in weights:
            recipe, size, classes, network = "cyclegan", 0.5, [], _generator(weights)
        else:
            what = (
                "the CoNIC baseline, which is another network than HoVer-Net"
                if any(name.startswith("backbone.") for name in weights)
                else "of no network that qpcells knows"
            )
            raise QpcellsError(
                f"{path} is {what}. Give a checkpoint of HoVer-Net, or of Remedios et al.'s "
                "ResNet-18 or CycleGAN."
            )
    except (KeyError, IndexError, ValueError, TypeError) as error:
        raise QpcellsError(f"{path} lacks some of its network's weights. Copy it again.") from error
    return {
        "name": path.stem,
        "recipe": recipe,
        "stain": "he",
        "pixel_size_um": size,
        "classes": {name: list(class_colour(name, {})) for name in classes},
        "network": network,
        "tissue": f"data that its file does not name; it is taken to be H&E at {size} µm a "
        "pixel, which `qpcells convert` can change",
        "licence": "that of its makers",
        "thresholds": {"detection": 0.5} if recipe.startswith("hovernet") else {},
    }


def _numbered(count: int) -> list[str]:
    return [f"Type {number + 1}" for number in range(count)]


def _hovernet(
    path: Path, weights: dict[str, Tensor]
) -> tuple[str, float, list[str], dict[str, Any]]:
    # An encoder alone, from which to train, suits either mode.
    kernel = weights.get("decoder.np.u3.conva.weight", torch.empty(5)).shape[-1]
    mode, types = (
        {5: "original", 3: "fast"}[kernel],
        len(weights.get("decoder.tp.u0.conv.weight", ())),
    )
    names = next((list(n) for data, n in _PUBLISHED.items() if data in path.name.lower()), [])
    if exists(table := path.with_name("type_info.json")) and len(names) != types - 1:
        try:
            listed = json.loads(read_limited(table, 1_000_000))
            names = [tidy_class(listed[str(number)][0]) for number in range(1, len(listed))]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise QpcellsError(
                f"{table} is not HoVer-Net's list of types. Correct or remove it."
            ) from error
    classes = (
        [NUCLEUS]
        if types < 3
        else names
        if len(set(names)) == len(names) == types - 1
        else _numbered(types - 1)
    )
    size = 0.5 if types == 2 and re.match(r"fold_\d", path.name) else 0.25
    network = {
        "mode": mode,
        "types": types,
        "width": len(weights["conv0./.weight"]),
        "enlarge": size / 0.25,
    }
    return "hovernet" + "-fast" * (mode == "fast"), size, classes, network


def _generator(weights: dict[str, Tensor]) -> dict[str, Any]:
    width, inputs = weights["model.1.weight"].shape[:2]
    return {
        "inputs": inputs,
        "width": width,
        "blocks": sum(name.endswith("conv_block.1.weight") for name in weights),
        "norm": "batch" if "model.2.weight" in weights else "instance",
        "own_statistics": True,
    }
