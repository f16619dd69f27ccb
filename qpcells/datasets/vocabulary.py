"""Which of a model's classes a dataset's label can mean."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from qpcells.core.classes import class_parts, tidy_class
from qpcells.core.errors import QpcellsError
from qpcells.core.tables import from_text, read_table

Meanings = Mapping[str, Sequence[str]]

_KINDS = {
    "epithelial": "epithelium healthyepithelial malignantepithelial neoplastic tumor tumour",
    "connective": "stroma stromal fibroblast muscle endothelial spindle",
    "immune": "inflammatory",
}
_BROADER = {word: kind for kind, words in _KINDS.items() for word in words.split()}


def _word(name: str) -> str:
    """Reduce a name so that `Plasma cells` and `plasma` are equal, but `CD8+` and `CD8-` not."""
    return re.sub(r"[\s_]|cells?\b", "", name.casefold().replace("_", " ")).removesuffix("s")


def _words(name: str) -> list[str]:
    return [_word(part) for part in class_parts(name)]


def meanings_of(labels: Iterable[str], classes: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Match by name, then as a base class, then by last or middle name, then by a few synonyms.

    >>> meanings_of(["inflammatory", "dead"], ["Tumor", "Immune cells: B", "Immune cells: T"])
    {'inflammatory': ('Immune cells: B', 'Immune cells: T')}
    """
    tests: tuple[Callable[[list[str], list[str]], bool], ...] = (
        lambda label, name: name == label,
        lambda label, name: name[: len(label)] == label or label[: len(name)] == name,
        lambda label, name: name[-1] == label[-1] and 1 in (len(name), len(label)),
        lambda label, name: len(label) == 1 and label[0] in name,
        lambda label, name: (
            len(label) == 1 and _BROADER.get(label[0], label[0]) == _BROADER.get(name[0], name[0])
        ),
    )
    meanings = {}
    for label in filter(_words, labels):
        matches = (tuple(c for c in classes if test(_words(label), _words(c))) for test in tests)
        if found := next(filter(None, matches), None):
            meanings[label] = found
    return meanings


def own_classes(labels: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Give labels their meanings among themselves: a base class stands for any derived from it."""
    spelled: dict[str, str] = {}
    names = {
        label: spelled.setdefault(label.casefold(), label) for label in sorted(labels) if label
    }
    leaves = [n for n in spelled if not any(other.startswith(f"{n}: ") for other in spelled)]
    return {
        label: tuple(
            spelled[leaf] for leaf in leaves if f"{leaf}: ".startswith(f"{name.casefold()}: ")
        )
        for label, name in names.items()
    }


def read_class_map(path: Path, classes: Sequence[str] | None = None) -> dict[str, tuple[str, ...]]:
    """Read a table of `label, class`, with a row for each class that a label can mean.

    Labels come back in lower case. If `classes` is given, each class must be among them.
    """
    table = read_table(
        path, lambda cells: {"label", "class"} <= set(cells), "the columns label and class"
    )
    meanings: dict[str, tuple[str, ...]] = {}
    columns = (table.column(table.header.index(name)) for name in ("label", "class"))
    for row, label, name in zip(table.rows, *(map(from_text, c) for c in columns), strict=True):
        found = meanings_of([name], classes or [tidy_class(name)]).get(name, ())
        if classes and name and not found:
            raise table.error(row, f"there is no class '{name}'. Use one of: {', '.join(classes)}.")
        key = tidy_class(label).casefold()
        meanings[key] = (*meanings.get(key, ()), *found)
    if not meanings:
        raise QpcellsError(f"{path} has no rows. Add one for each label.")
    return meanings


def among(classes: Iterable[str]) -> Callable[[str], bool]:
    """Return a test for whether a label is one of these classes, or derived from one."""
    wanted = [_words(name) for name in classes]
    return lambda label: any(
        _words(label)[: len(w)] == w or _words(label)[-1:] == w for w in wanted
    )
