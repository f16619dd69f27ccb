"""Conditions on markers, such as `CD3 & !(CD4 | CD8)`. They are parsed, and never run as code."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

MAX_DEPTH, MAX_CHARACTERS = 40, 10_000
_MAX_SEARCH_STEPS = 3_000_000
_WORDS = {"and": "&", "or": "|", "not": "!", "&&": "&", "||": "|", "~": "!"}
_TOKEN = re.compile(r"""\s*(?:"([^"]+)"|'([^']+)'|(\w(?:[\w./-]*\w)?)|(&&|\|\||\S))([-+?]?)""")


@dataclass(frozen=True)
class Is:
    name: str
    if_absent: bool = False
    """What it counts as in a panel that lacks the marker."""


@dataclass(frozen=True)
class Not:
    part: Condition


@dataclass(frozen=True)
class Joined:
    every: bool
    """Whether all parts must hold, or any."""
    parts: tuple[Condition, ...]


type Condition = bool | Is | Not | Joined


def negated(part: Condition) -> Condition:
    return not part if isinstance(part, bool) else part.part if isinstance(part, Not) else Not(part)


def joined(every: bool, *parts: Condition) -> Condition:
    if any(part is (not every) for part in parts):
        return not every
    open_parts = tuple(part for part in parts if part is not every)
    return (
        Joined(every, open_parts) if len(open_parts) > 1 else open_parts[0] if open_parts else every
    )


def _tokens(text: str) -> Iterator[str | Condition]:
    for double, single, word, sign, suffix in _TOKEN.findall(text):
        if sign or word.casefold() in _WORDS:
            yield from filter(None, [_WORDS.get((sign or word).casefold(), sign), suffix])
        else:
            marker = Is(double or single or word, if_absent=suffix == "?")
            yield Not(marker) if suffix == "-" else marker


def parse(text: str) -> Condition:
    """Read a condition, or raise `ValueError` with the cause.

    >>> parse("CD3+ and not CD4") == parse("CD3 & CD4-")
    True
    """
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it is longer than {MAX_CHARACTERS:,} characters")
    tokens = [None, *reversed(list(_tokens(text)))]

    def unexpected(wanted: str) -> ValueError:
        token = tokens[-1].part if isinstance(tokens[-1], Not) else tokens[-1]
        found = (
            "the end" if token is None else f"'{token.name if isinstance(token, Is) else token}'"
        )
        return ValueError(f"{found} comes where {wanted} should")

    def series(sign: str, depth: int) -> Condition:
        parts: list[Condition] = []
        while not parts or (tokens[-1] == sign and tokens.pop()):
            parts.append(series("&", depth) if sign == "|" else single(depth))
        return joined(sign == "&", *parts)

    def single(depth: int) -> Condition:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if tokens[-1] not in ("!", "(") and not isinstance(tokens[-1], Is | Not):
            raise unexpected("a marker")
        if isinstance(token := tokens.pop(), Is | Not):
            return token
        if token == "!":  # noqa: S105 - not a password
            return negated(single(depth + 1))
        inner = series("|", depth + 1)
        if tokens[-1] != ")":
            raise unexpected("&, | or )")
        tokens.pop()
        return inner

    condition = series("|", 0)
    if tokens[-1] is not None:
        raise unexpected("& or |")
    return condition


def mentions(condition: Condition) -> Iterator[Is]:
    if isinstance(condition, Is):
        yield condition
    elif not isinstance(condition, bool):
        for part in [condition.part] if isinstance(condition, Not) else condition.parts:
            yield from mentions(part)


def replaced(condition: Condition, change: Callable[[Is], Condition]) -> Condition:
    """Change each marker, and simplify."""
    if isinstance(condition, Is):
        return change(condition)
    if isinstance(condition, Not):
        return negated(replaced(condition.part, change))
    if isinstance(condition, Joined):
        return joined(condition.every, *(replaced(part, change) for part in condition.parts))
    return condition


def holds(
    condition: Condition, positive: Mapping[str, NDArray[np.bool_]]
) -> NDArray[np.bool_] | np.bool_:
    if isinstance(condition, Is):
        return positive[condition.name]
    if isinstance(condition, Not):
        return ~holds(condition.part, positive)
    if isinstance(condition, Joined):
        combine = np.logical_and if condition.every else np.logical_or
        return reduce(combine, (holds(part, positive) for part in condition.parts))
    return np.bool_(condition)


class Search:
    """Finds marker patterns that meet conditions, within one budget for all its searches."""

    def __init__(self) -> None:
        self._steps = 0

    def example(self, condition: Condition) -> list[str] | None:
        """Return the positive markers of a pattern that meets it, or None if none does."""
        waiting: list[tuple[Condition, list[str]]] = [(condition, [])]
        while waiting:
            rest, positive = waiting.pop()
            if rest is True:
                return positive
            if rest is not False:
                name = next(mentions(rest)).name
                waiting.append((self._assuming(rest, name, True), [*positive, name]))
                waiting.append((self._assuming(rest, name, False), positive))
        return None

    def _assuming(self, condition: Condition, name: str, value: bool) -> Condition:
        def change(marker: Is) -> Condition:
            self._steps += 1
            return value if marker.name == name else marker

        if self._steps > _MAX_SEARCH_STEPS:
            raise ValueError("its rules are too intricate to check")
        return replaced(condition, change)
