"""Each recipe's network."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from qpcells.models.compact.network import CompactNetwork
from qpcells.models.cyclegan import Generator
from qpcells.models.hovernet.network import HoverNet
from qpcells.models.points import NETWORKS
from qpcells.models.resnet import PatchResNet


def build(recipe: str, classes: int, options: Mapping[str, Any]) -> nn.Module:
    family = recipe.partition("-")[0]
    if family in ("compact", "resnet18"):
        return (CompactNetwork if family == "compact" else PatchResNet)(classes, **options)
    return {**NETWORKS, "hovernet": HoverNet, "cyclegan": Generator}[family](**options)
