"""Find a slide on this machine, wherever the project was made. The project is never changed."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from qpcells.core.errors import QpcellsError


def uri_parts(uri: str) -> tuple[str, ...] | None:
    """Split a `file:` URI of any system into its root and names; None for other schemes.

    >>> uri_parts("file:/C:/My%20Slides/a+b.svs"), uri_parts("file:////nas/share/x.svs")
    (('C:', 'My Slides', 'a+b.svs'), ('//nas', 'share', 'x.svs'))
    """
    if not (match := re.fullmatch(r"(?is)file:(/*)(.+)", uri)):
        return None
    slashes, names = len(match[1]), [name for name in unquote(match[2]).split("/") if name]
    if not names or re.fullmatch(r"[A-Za-z]:", names[0]):
        return tuple(names) or None
    if slashes == 2 and names[0] == "localhost":
        return ("", *names[1:])
    return (f"//{names[0]}", *names[1:]) if slashes == 2 or slashes > 3 else ("", *names)


def _shared(left: Sequence[str], right: Sequence[str]) -> int:
    """Count the leading names that two paths have in common, whatever their case."""
    same = [a.casefold() == b.casefold() for a, b in zip(left, right, strict=False)]
    return [*same, False].index(False)


class SlideFinder:
    """Tries the stored path, that path relative to the moved project, then the search folders."""

    def __init__(self, folder: Path, previous_uri: str, search: Sequence[Path] = ()) -> None:
        for directory in search:
            if not directory.is_dir():
                raise QpcellsError(
                    f"{directory} is not a folder. Pass the slides' folder to --slides."
                )
        self._folder, self._search = folder, search
        self._previous = (uri_parts(previous_uri) or ())[:-1]

    @cached_property
    def _by_name(self) -> dict[str, set[Path]]:
        found = defaultdict(set)
        for directory in self._search:
            for parent, _, names in os.walk(directory):
                for name in names:
                    found[name.casefold()].add(Path(parent, name).absolute())
        return found

    def find(self, uri: str) -> Path:
        if (parts := uri_parts(uri)) is None:
            raise QpcellsError(
                f"Its slide is not a file, but {uri}. Add a local copy to the project."
            )
        stored = "/".join(parts)
        candidates = [Path(stored)] if Path(stored).is_absolute() else []
        if shared := _shared(self._previous, parts):
            relative = Path(self._folder, *[".."] * (len(self._previous) - shared), *parts[shared:])
            candidates.append(Path(os.path.normpath(relative)))
        for candidate in candidates:
            if os.path.isfile(candidate):
                return candidate

        namesakes = self._by_name.get(parts[-1].casefold(), set())
        likeness = {path: _shared(path.parts[::-1], parts[::-1]) for path in namesakes}
        best = sorted(path for path in likeness if likeness[path] == max(likeness.values()))
        if len({path.resolve() for path in best}) > 1:
            raise QpcellsError(
                f"Its slide could be {best[0]} or {best[1]}. Pass a narrower folder to --slides."
            )
        if not best:
            raise QpcellsError(
                f"Its slide {stored} was not found. Connect the drive, or pass the folder that "
                "holds the slide as --slides DIR."
            )
        return best[0]
