"""A study's folder: `study.sqlite`, and a picture of each region."""

import random
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from qpcells.core.errors import QpcellsError

FORMAT_VERSION = 1
DATABASE, PICTURES = "study.sqlite", "pictures"
_SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE study (question TEXT NOT NULL);
CREATE TABLE readers (name TEXT PRIMARY KEY, token TEXT NOT NULL UNIQUE);
CREATE TABLE regions (
    id INTEGER PRIMARY KEY, image TEXT, place TEXT, patient TEXT, kind TEXT, area_mm2 REAL,
    reference INTEGER, model INTEGER
);
CREATE TABLE turns (
    reader TEXT REFERENCES readers, position INTEGER, region INTEGER REFERENCES regions,
    bin INTEGER CHECK (bin BETWEEN 0 AND 6), answered TEXT, PRIMARY KEY (reader, position)
);
"""


class Region(NamedTuple):
    id: int
    image: str
    place: str
    patient: str
    kind: str
    area_mm2: float
    reference: int | None
    """The count that a person's labels give, if they cover it."""
    model: int | None


def picture_path(folder: Path, region: int) -> Path:
    return folder / PICTURES / f"{region}.jpg"


def create(folder: Path, question: str, readers: Sequence[str], regions: Sequence[Region]) -> None:
    """Give each reader an unguessable token, and the regions in an order of their own."""
    (folder / DATABASE).touch(0o600)  # the tokens are passwords
    with closing(sqlite3.connect(folder / DATABASE)) as database, database:
        database.executescript(_SCHEMA)
        database.execute("INSERT INTO study VALUES (?)", [question])
        database.executemany("INSERT INTO regions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", regions)
        for reader in readers:
            database.execute(
                "INSERT INTO readers VALUES (?, ?)", [reader, secrets.token_urlsafe(24)]
            )
            order = random.SystemRandom().sample([region.id for region in regions], len(regions))
            turns = [(reader, position, region) for position, region in enumerate(order)]
            database.executemany("INSERT INTO turns VALUES (?, ?, ?, NULL, NULL)", turns)


class Study:
    """Every call is a transaction of its own, so any thread may make one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / DATABASE).is_file():
            raise QpcellsError(
                f"There is no study in {folder}. Check the path, or make one with `qpcells study "
                "new`."
            )
        if self._rows("PRAGMA user_version")[0][0] > FORMAT_VERSION:
            raise QpcellsError(f"{folder} was made by a newer qpcells. Upgrade qpcells to go on.")
        self.question: str = self._rows("SELECT question FROM study")[0][0]
        self.tokens: dict[str, str] = dict(
            self._rows("SELECT name, token FROM readers ORDER BY rowid")
        )

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.folder / DATABASE, timeout=30)) as database, database:
                database.execute("PRAGMA synchronous = FULL")
                yield database
        except sqlite3.Error as error:
            raise QpcellsError(
                f"Cannot use {self.folder / DATABASE}: {error}. Check its disk, or restore it "
                "from a backup."
            ) from error

    def _rows(self, query: str, *values: object) -> list[tuple]:
        with self._transaction() as database:
            return database.execute(query, values).fetchall()

    def reader_of(self, token: str) -> str | None:
        given = token.encode(errors="replace")
        return next(
            (n for n, own in self.tokens.items() if secrets.compare_digest(own.encode(), given)),
            None,
        )

    def regions(self) -> list[Region]:
        return [Region(*row) for row in self._rows("SELECT * FROM regions ORDER BY id")]

    def turns(self, reader: str) -> list[tuple[int, int | None]]:
        """Return each region in the reader's order, with the bin that was chosen, if any."""
        return self._rows(
            "SELECT region, bin FROM turns WHERE reader = ? ORDER BY position", reader
        )

    def answer(self, reader: str, position: int, chosen: int) -> None:
        """It is on the disk when this returns."""
        self._rows(
            "UPDATE turns SET bin = ?, answered = datetime('now') WHERE reader = ? AND position "
            "= ?",
            chosen,
            reader,
            position,
        )
