"""Settle, for one image, which measurement and which threshold each marker of the rules gets."""

from collections.abc import Sequence
from dataclasses import dataclass

from qpcells.core.errors import QpcellsError
from qpcells.markers.measured import Mean
from qpcells.markers.names import find_marker, key
from qpcells.markers.rules import Rules
from qpcells.markers.thresholds import Threshold


@dataclass(frozen=True)
class Gate:
    marker: str
    """As the rules write it."""
    mean: Mean
    threshold: Threshold | None


def match_panel(rules: Rules, channels: Sequence[str]) -> tuple[Rules, dict[str, str]]:
    """Return the rules that these channels allow, and the channel for each of their markers."""
    found = {m: find_marker(rules.channels.get(key(m), m), channels) for m in rules.markers}
    matched = {marker: channels[at] for marker, at in found.items() if at is not None}
    usable = rules.for_panel(matched)
    needed = [m for m in rules.required if m not in matched]
    if needed or not usable.markers:
        raise QpcellsError(
            f"It has no channel for {', '.join(needed) or 'any marker'} of the rules "
            f"'{rules.title}', "
            f"only {', '.join(channels)}. Rename its channels in QuPath, or pass other --rules."
        )
    return usable, {marker: matched[marker] for marker in usable.markers}


def choose_gates(
    rules: Rules,
    matched: dict[str, str],
    channels: Sequence[str],
    layers: Sequence[Sequence[Threshold]],
    compartment: str | None,
) -> list[Gate]:
    """Take each threshold from the first of the `layers` that has one."""

    def meant(threshold: Threshold) -> list[str]:
        if same := [marker for marker in matched if key(marker) == key(threshold.marker)]:
            return same
        at = (
            None
            if key(threshold.marker) in rules.channels
            else find_marker(threshold.marker, channels)
        )
        on_channel = [
            marker for marker, name in matched.items() if at is not None and name == channels[at]
        ]
        return [marker for marker in on_channel if key(marker) not in rules.channels]

    chosen: dict[str, Threshold] = {}
    for layer in reversed(layers):
        own: dict[str, Threshold] = {}
        for threshold in layer:
            for marker in meant(threshold):
                other = own.setdefault(marker, threshold)
                if (other.value, other.compartment) != (threshold.value, threshold.compartment):
                    raise QpcellsError(
                        f"{marker} has two thresholds, in {other.source} and in "
                        f"{threshold.source}. Remove one."
                    )
        chosen |= own
    gates = []
    for marker, channel in matched.items():
        given = chosen.get(marker)
        part = (
            (given and given.compartment)
            or compartment
            or rules.compartments.get(key(marker), rules.compartment)
        )
        gates.append(Gate(marker, Mean(channel, part), given))
    return gates
