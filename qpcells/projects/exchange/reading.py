"""Recognise an exchange file and read it."""

import gzip
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import shapely

from qpcells.core.errors import QpcellsError
from qpcells.core.files import explained_read, read_limited, require_within
from qpcells.projects.exchange.features import (
    MAX_IMPORT_BYTES,
    MAX_STREAMED_BYTES,
    Feature,
    Imported,
)
from qpcells.projects.exchange.geojson import read_geojson
from qpcells.projects.exchange.hovernet import is_hovernet, read_hovernet
from qpcells.projects.exchange.json_stream import load_lazily
from qpcells.projects.exchange.labels import LABEL_SUFFIXES, read_labels
from qpcells.projects.exchange.points import TABLE_SUFFIXES, read_points
from qpcells.projects.exchange.xml_files import read_xml

_BATCH = 10_000
_JSON_SUFFIXES = (".geojson", ".json")
_MALFORMED = (LookupError, TypeError, AttributeError, OverflowError, shapely.errors.ShapelyError)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON (line {error.lineno}: {error.msg})"
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text"
    except RecursionError:
        cause = "it is nested too deeply"
    except zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError:
        cause = "it is a damaged or encrypted archive"
    except ValueError as error:
        cause = str(error)
    except _MALFORMED as error:
        cause = (
            f"an object lacks {error}"
            if isinstance(error, KeyError)
            else "its objects are not in a known form"
        )
    else:
        return
    raise QpcellsError(
        f"Cannot import {path}: {cause}. Export it again from the program that made it."
    )


def read_type_info(path: Path) -> dict[str, Any]:
    """Read HoVer-Net's `type_info.json`."""
    with _explained(path):
        table = json.loads(read_limited(path, MAX_IMPORT_BYTES))
        return {
            str(number): (str(name), [int(v) for v in colour])
            for number, (name, colour) in table.items()
        }


def read_file(path: Path, type_info: Mapping[str, Any]) -> Iterator[tuple[list[str], Imported]]:
    """Yield each set of objects in a file, with the names that may tell its image, best first.

    Take a set's features through `batches_of`, before asking for the next set.
    """
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        yield from (([image or path.name], points) for image, points in read_points(path).items())
    elif suffix in (".xml", *LABEL_SUFFIXES):
        data = read_limited(path, MAX_IMPORT_BYTES)
        with _explained(path), np.errstate(invalid="ignore"):
            imported = read_xml(data) if suffix == ".xml" else read_labels(data, path)
        yield [path.name], imported
    elif suffix in (*_JSON_SUFFIXES, ".zip", ".gz"):
        with explained_read(path), _explained(path), ExitStack() as opened:
            for names, file in _json_files(path, opened):
                yield names, _read_json(file, type_info)
    else:
        raise QpcellsError(
            f"{path} is in no format that qpcells imports. Give GeoJSON (also zipped), ASAP or "
            "Aperio XML, HoVer-Net JSON, a label image or a point CSV."
        )


def batches_of(imported: Imported, path: Path) -> Iterator[list[Feature]]:
    features = iter(imported.features)
    while True:
        with explained_read(path), _explained(path), np.errstate(invalid="ignore"):
            batch = list(islice(features, _BATCH))
        if not batch:
            return
        yield batch


def _json_files(path: Path, opened: ExitStack) -> list[tuple[list[str], IO[bytes]]]:
    suffix = path.suffix.lower()
    require_within(path, MAX_STREAMED_BYTES if suffix in _JSON_SUFFIXES else MAX_IMPORT_BYTES)
    file: Any = opened.enter_context(path.open("rb"))
    too_large = ValueError(f"it unpacks to over {MAX_IMPORT_BYTES // 10**6} MB")
    if suffix == ".gz":
        file = gzip.GzipFile(fileobj=file)
        # Measuring first costs no memory, whatever the archive claims.
        if file.seek(MAX_IMPORT_BYTES + 1) > MAX_IMPORT_BYTES:
            raise too_large
        file.seek(0)
    if suffix != ".zip":
        return [([path.name], file)]
    archive = zipfile.ZipFile(file)
    members = {PurePosixPath(member.filename): member for member in archive.infolist()}
    # macOS adds hidden twins of every file to its archives.
    wanted = {
        p: m
        for p, m in members.items()
        if p.suffix.lower() in _JSON_SUFFIXES and not p.name.startswith(".")
    }
    if not wanted:
        raise ValueError("it holds no .geojson or .json file")
    if sum(member.file_size for member in wanted.values()) > MAX_IMPORT_BYTES:
        raise too_large
    return [([p.name, path.name], opened.enter_context(archive.open(m))) for p, m in wanted.items()]


def _read_json(file: IO[bytes], type_info: Mapping[str, Any]) -> Imported:
    def streams(earlier: Mapping[str, Any], key: str, opening: str) -> bool:
        # HoVer-Net's nuclei cannot be placed before its magnification is known.
        return (key, opening) == ("features", "[") or (key == "nuc" and "mag" in earlier)

    document = load_lazily(file, streams)
    return read_hovernet(document, type_info) if is_hovernet(document) else read_geojson(document)
