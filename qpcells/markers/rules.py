"""Rule files, which turn marker calls into classes."""

import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import combinations, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpcells.core.classes import class_colour, tidy_class
from qpcells.core.errors import QpcellsError
from qpcells.core.files import read_limited
from qpcells.core.objects import Colour
from qpcells.markers import logic
from qpcells.markers.ihc import parse_compartment
from qpcells.markers.logic import Condition, Is, joined, negated
from qpcells.markers.names import key

FORMAT_VERSION = 1
PRESETS = Path(__file__).with_name("presets")
NO_RULE = 0
_MAX_BYTES, _MAX_RULES, _MAX_MENTIONS = 1_000_000, 200, 5000
_KEYS: Mapping[str, Mapping[str, type]] = {
    "the file": {
        **dict.fromkeys(("title", "caveat", "compartment"), str),
        **dict.fromkeys(("first_match", "any_panel"), bool),
        **dict.fromkeys(("groups", "gates", "compartments", "rivals"), dict),
        **{"format_version": int, "exclude": list, "class": list},
    },
    "exclude": {"reason": str, "when": str},
    "class": {"name": str, "when": str, "colour": list},
}


@dataclass(frozen=True)
class Rule:
    number: int
    """From 1 for classes, and from -1 down for exclusions."""
    name: str
    """The class, or the reason for excluding."""
    text: str
    condition: Condition
    colour: Colour | None = None


@dataclass(frozen=True)
class Rules:
    title: str
    caveat: str
    exclusions: list[Rule]
    classes: list[Rule]
    first_match: bool
    any_panel: bool
    channels: Mapping[str, str]
    """The marker that a named gate is set on, by the gate's `key`."""
    compartment: str
    compartments: Mapping[str, str]
    """Where single markers are measured instead, by their `key`."""
    rivals: list[list[str]]
    """Lineages of which a cell can have only one, each with its markers."""

    @property
    def markers(self) -> list[str]:
        return list(
            dict.fromkeys(m.name for rule in self.all for m in logic.mentions(rule.condition))
        )

    @property
    def required(self) -> list[str]:
        """The markers that a panel must have."""
        mentions = (m for rule in self.all for m in logic.mentions(rule.condition))
        return [*dict.fromkeys(m.name for m in mentions if not (self.any_panel or m.if_absent))]

    @property
    def all(self) -> list[Rule]:
        return self.exclusions + self.classes

    def for_panel(self, present: Collection[str]) -> Rules:
        """Settle the markers that are absent, and drop the rules that then never hold."""

        def known(marker: Is) -> Condition:
            return marker if marker.name in present else marker.if_absent

        def usable(rules: list[Rule]) -> list[Rule]:
            settled = [replace(r, condition=logic.replaced(r.condition, known)) for r in rules]
            return [rule for rule in settled if rule.condition is not False]

        return replace(self, exclusions=usable(self.exclusions), classes=usable(self.classes))

    def calls(
        self, means: Mapping[str, NDArray[np.float32]], thresholds: Mapping[str, float]
    ) -> dict[str, NDArray[np.bool_]]:
        """Mark the positive cells. Among rivals, the highest multiple of a threshold wins."""
        positive = {marker: is_positive(means[marker], cut) for marker, cut in thresholds.items()}
        lineages = [
            own for markers in self.rivals if (own := [m for m in markers if m in positive])
        ]
        strengths = [
            np.max(
                [np.where(positive[m], means[m] / max(thresholds[m], 1e-12), -np.inf) for m in own],
                axis=0,
            )
            for own in lineages
        ]
        winner = np.argmax(strengths, axis=0) if strengths else None
        for number, own in enumerate(lineages):
            positive |= {marker: positive[marker] & (winner == number) for marker in own}
        return positive

    def decide(self, positive: Mapping[str, NDArray[np.bool_]], count: int) -> NDArray[np.int16]:
        """Return the number of the first rule that holds for each cell, or `NO_RULE`."""
        numbers = np.full(count, NO_RULE, np.int16)
        for rule in reversed(self.all):
            np.copyto(numbers, rule.number, where=logic.holds(rule.condition, positive))
        return numbers

    def check(self) -> list[str]:
        """Refuse overlapping classes. Return notes on gaps, and on classes that no cell can get."""
        search, notes = logic.Search(), []
        kept = joined(True, *(negated(rule.condition) for rule in self.exclusions))

        def cell(positive: list[str]) -> str:
            return (
                "a cell that is positive for "
                f"{'only ' + ', '.join(positive) if positive else 'nothing'}"
            )

        for a, b in () if self.first_match else combinations(self.classes, 2):
            both = joined(True, a.condition, b.condition, kept)
            if (
                a.name != b.name
                and a.text
                and b.text
                and (found := search.example(both)) is not None
            ):
                raise ValueError(
                    f"{cell(found)} would be both '{a.name}' and '{b.name}', unless you set "
                    "first_match = true"
                )
        unclaimed = kept
        for rule in self.classes:
            if search.example(joined(True, rule.condition, unclaimed)) is None:
                notes.append(
                    f"No cell can become '{rule.name}' by rule {rule.number}: the rules before "
                    "it take them all."
                )
            unclaimed = joined(True, negated(rule.condition), unclaimed)
        if (found := search.example(unclaimed)) is not None:
            notes.append(f"The rules have a gap: {cell(found)} gets no class.")
        return notes


def is_positive(means: NDArray[np.float32], threshold: float) -> NDArray[np.bool_]:
    # Means are stored in single precision, so a cell that shows the threshold's digits meets it.
    with np.errstate(over="ignore"):
        return means >= np.float32(threshold)


def read_rules(name_or_path: str | Path) -> tuple[Rules, list[str]]:
    """Read a preset or a file, and check it. Also return the notes of that check."""
    presets = {path.stem: path for path in PRESETS.glob("*.toml")}
    path = presets.get(str(name_or_path).lower(), Path(name_or_path).expanduser())
    if not path.is_file():
        raise QpcellsError(
            f"There are no rules '{name_or_path}'. Give a file, or one of: "
            f"{', '.join(sorted(presets))}."
        )
    try:
        rules = _rules(tomllib.loads(read_limited(path, _MAX_BYTES).decode("utf-8-sig")), path.stem)
        return rules, rules.check()
    except UnicodeDecodeError:
        raise QpcellsError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except QpcellsError as error:
        raise error if str(path) in str(error) else QpcellsError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise QpcellsError(
            f"Cannot use the rules in {path}: {cause}. Correct the file; {presets['intestine']} "
            "is an example."
        ) from error


def _checked(table: Any, kind: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError(f"each {kind} has to start with [[{kind}]]")
    table = {name.casefold().replace("color", "colour"): value for name, value in table.items()}
    for name, value in table.items():
        if name not in _KEYS[kind]:
            raise ValueError(f"{kind} has '{name}', which is none of {', '.join(_KEYS[kind])}")
        inner = value.values() if isinstance(value, dict) else ()
        if not isinstance(value, _KEYS[kind][name]) or not all(isinstance(v, str) for v in inner):
            raise ValueError(f"'{name}' in {kind} has the wrong kind of value")
    return table


def _rules(document: dict[str, Any], title: str) -> Rules:
    document = _checked(document, "the file")
    if document.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise ValueError("it is for a newer qpcells")
    group_names = {key(name) for name in document.get("groups", {})}
    groups: dict[str, Condition] = {}
    spelled: dict[str, str] = {}

    def resolved(marker: Is) -> Condition:
        if (name := key(marker.name)) in group_names - set(groups):
            raise ValueError(f"the group {marker.name} has to be defined before it")
        return groups.get(name, replace(marker, name=spelled.setdefault(name, marker.name)))

    def condition(text: str) -> Condition:
        try:
            parsed = logic.replaced(logic.parse(text), resolved)
            if any(islice(logic.mentions(parsed), _MAX_MENTIONS, None)):
                raise ValueError(f"its groups name markers over {_MAX_MENTIONS:,} times")
        except ValueError as error:
            raise ValueError(f'in "{text[:80]}", {error}') from error
        return parsed

    def rule(number: int, table: Any) -> Rule:
        table = _checked(table, "class" if number > 0 else "exclude")
        text, last = table.get("when", ""), number == len(document["class"])
        name = tidy_class(table.get("name", "")) if number > 0 else table.get("reason", text)
        if not name or not (text or last):
            raise ValueError("each class needs a name, and each rule but the last class a `when`")
        colour = table.get("colour") or class_colour(name, {})
        if len(colour) != 3 or not all(isinstance(c, int) and 0 <= c < 256 for c in colour):
            raise ValueError(f"the colour of '{name}' is not three numbers from 0 to 255")
        return Rule(
            number, name, text, condition(text) if text else True, (colour[0], colour[1], colour[2])
        )

    for name, text in document.get("groups", {}).items():
        groups[key(name)] = condition(text)
    if not 0 < len(document.get("class", ())) <= _MAX_RULES - len(document.get("exclude", ())):
        raise ValueError(f"it needs at least one [[class]], and at most {_MAX_RULES} rules")
    return Rules(
        title=document.get("title", title),
        caveat=" ".join(document.get("caveat", "").split()),
        exclusions=[rule(-n, table) for n, table in enumerate(document.get("exclude", ()), 1)],
        classes=[rule(n, table) for n, table in enumerate(document["class"], 1)],
        rivals=[
            [m.name for m in logic.mentions(condition(text))]
            for text in document.get("rivals", {}).values()
        ],
        first_match=document.get("first_match", False),
        any_panel=document.get("any_panel", False),
        channels={key(gate): marker for gate, marker in document.get("gates", {}).items()},
        compartment=parse_compartment(document.get("compartment", "cell")),
        compartments={
            key(m): parse_compartment(c) for m, c in document.get("compartments", {}).items()
        },
    )
