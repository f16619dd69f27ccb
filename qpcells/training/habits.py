"""Learn from datasets whose labellers disagree on what counts as a nucleus.

Given one centre map for all, a network learns to tell the training fields apart, and on new tissue
it follows the sparser labellers. So each dataset gets a correction of its own, dropped afterwards.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qpcells.models.compact.layout import CLASS_LOGITS
from qpcells.models.compact.network import CompactNetwork
from qpcells.models.compact.targets import Targets
from qpcells.training.compact_task import CompactTask

_GAIN = 3  # lets the corrections learn sooner than the layers beneath them
_SHRINKAGE = 0.002


def with_outputs(
    network: CompactNetwork, into: type[CompactNetwork], classes: int
) -> CompactNetwork:
    """Copy a network, cutting its last outputs off or adding some that are zero."""
    copy, weights = into(classes, **network.options), network.state_dict()
    for key in ("head.weight", "head.bias"):
        weights[key] = torch.cat([weights[key], 0 * weights[key]])[: CLASS_LOGITS.start + classes]
    copy.load_state_dict(weights)
    return copy


class HabitNetwork(CompactNetwork):
    """Has a map for each habit after its classes. Habit 0 is the one that it keeps."""

    classes: int

    @classmethod
    def of(cls, network: CompactNetwork, habits: int) -> Self:
        classes = network.head.out_channels - CLASS_LOGITS.start
        copy = with_outputs(network, cls, classes + habits)
        assert isinstance(copy, cls)
        copy.classes = classes
        return copy

    def plain(self) -> CompactNetwork:
        return with_outputs(self, CompactNetwork, self.classes)

    def folded(self) -> CompactNetwork:  # type: ignore[override]
        return self.plain().folded()


@dataclass
class HabitTask(CompactTask):
    def compared(self, output: Tensor, rgb: Tensor, targets: Targets) -> dict[str, Tensor]:
        assert isinstance(self.network, HabitNetwork)
        end, habit = CLASS_LOGITS.start + self.network.classes, targets.habit
        own = output[torch.arange(len(habit), device=habit.device), end + habit].float()
        own = own * (habit > 0)[:, None, None] * _GAIN
        losses = super().compared(output[:, :end], rgb, targets._replace(lean=-own))
        return losses | {"habit": own.square().mean() * _SHRINKAGE}
