"""A QuPath project, open for reading. `saving.Change` is the only way to alter one."""

import difflib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageEntry
from qpcells.core.objects import Colour
from qpcells.projects import qpproj
from qpcells.projects.locating import SlideFinder
from qpcells.projects.qpdata.document import DataFile, UnreadableDataError

PathLike = str | os.PathLike[str]
DEFAULT_NAME = "project.qpproj"


def project_file(location: PathLike) -> Path:
    """Return the `.qpproj` that a path names, or would name if the project existed."""
    path = Path(os.path.abspath(Path(location).expanduser()))
    if path.suffix.lower() == ".qpproj" and not path.is_dir():
        return path
    if path.is_file():
        raise QpcellsError(f"{path} is not a QuPath project. Give a .qpproj file or its folder.")
    found = sorted(p for p in path.glob("*.qpproj") if not p.name.startswith("."))
    if len(found) > 1:
        names = ", ".join(p.name for p in found)
        raise QpcellsError(f"{path} holds several projects ({names}). Give the file that you mean.")
    return found[0] if found else path / DEFAULT_NAME


def _folded(name: str) -> str:
    # macOS spells accents in file names as two characters.
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


class Project:
    def __init__(self, location: PathLike) -> None:
        self.path = project_file(location)
        if not self.path.is_file():
            raise QpcellsError(
                f"There is no project at {self.path}. Check the path, or make one with `qpcells "
                "new`."
            )
        self.folder = self.path.parent
        self.document = qpproj.read_json(self.path)
        self.images = qpproj.read_entries(self.document, self.path)
        self.classes_path = self.folder / "classifiers" / "classes.json"
        self.state_folder = self.folder / "qpcells"

    def classes(self) -> dict[str, Colour]:
        return qpproj.read_classes(self.classes_path)

    def finder(self, search: Sequence[PathLike] = ()) -> SlideFinder:
        return SlideFinder(
            self.folder, str(self.document.get("uri", "")), [Path(p) for p in search]
        )

    def label(self, image: ImageEntry) -> str:
        """Return the image's name, with its ID if the name is not unique."""
        shared = len(self.named(image.name)) > 1
        return f"{image.name} (ID {image.id})" if shared else image.name

    def named(self, name: str, by_id: bool = True) -> list[ImageEntry]:
        """Return the images that a person means by `name`, who may leave out case and suffix."""
        keys = [("exact", name), *((way, _folded(name)) for way in ("folded", "stem", "label"))]
        found = (self._by_name.get(key) for key in [*keys, *[("id", name)] * by_id])
        return next(filter(None, found), [])

    @cached_property
    def _by_name(self) -> dict[tuple[str, str], list[ImageEntry]]:
        index = defaultdict(list)
        for image in self.images:
            folded = _folded(image.name)
            spellings = {
                "exact": image.name,
                "folded": folded,
                "stem": re.sub(r"(\.ome)?\.[a-z][a-z0-9]{1,5}$", "", folded),
                "label": f"{folded} (id {image.id})",
                "id": str(image.id),
            }
            for key in spellings.items():
                index[key].append(image)
        return dict(index)

    def one_named(self, name: str) -> ImageEntry:
        first, *others = self.select([name])
        if others:
            raise QpcellsError(
                f"{len(others) + 1} images are named like '{name}'. Choose one as --image "
                f"'{first.name} (ID {first.id})'."
            )
        return first

    def select(self, names: Sequence[str] = (), ids: Sequence[int] = ()) -> list[ImageEntry]:
        """Return the images with these names or IDs, or all if there are none."""
        chosen = set(ids)
        if unknown := chosen - {image.id for image in self.images}:
            raise QpcellsError(
                f"{self.path} has no image with ID {min(unknown)}. See `qpcells info`."
            )
        for name in names:
            if not (found := self.named(name)):
                close = difflib.get_close_matches(name, [image.name for image in self.images], 1)
                hint = (
                    f"Did you mean '{close[0]}'?" if close else "`qpcells info` lists the images."
                )
                raise QpcellsError(f"{self.path} has no image '{name}'. {hint}")
            chosen.update(image.id for image in found)
        return [image for image in self.images if image.id in chosen or not chosen]

    def data_path(self, image: ImageEntry) -> Path:
        return self.folder / "data" / str(image.id) / "data.qpdata"

    def saved_path(self, image: ImageEntry) -> Path | None:
        """Return the file that holds the image's objects, or None if it was never saved.

        A lone `.bkp` is the user's data: QuPath was stopped in the middle of a save.
        """
        path = self.data_path(image)
        # The data file is looked for twice, since a save in progress swaps the two names.
        for candidate in (path, path.with_name("data.qpdata.bkp"), path):
            try:
                candidate.lstat()
            except FileNotFoundError:
                continue
            except OSError as error:
                raise UnreadableDataError(candidate, str(error.strerror)) from error
            return candidate
        return None

    @contextmanager
    def read(self, image: ImageEntry) -> Iterator[DataFile]:
        """Open the image's objects. A file that cannot be read is never taken as empty."""
        saved = self.saved_path(image)
        with open_data(image, saved, saved or self.data_path(image)) as data:
            yield data


@contextmanager
def open_data(image: ImageEntry, path: Path | None, shown_as: Path) -> Iterator[DataFile]:
    """Open a data file or a copy of it; with no path, an image with no objects."""
    if path is None:
        yield DataFile.empty(image.builder, shown_as)
        return
    try:
        file = path.open("rb")
    except OSError as error:
        raise UnreadableDataError(shown_as, str(error.strerror)) from error
    with file:
        yield DataFile.parse(file, shown_as)
