"""Recognise an exchange file and read it."""

import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import shapely

from qpcells.core.errors import QpcellsError
from qpcells.core.files import read_limited
from qpcells.projects.exchange.features import MAX_IMPORT_BYTES, Imported
from qpcells.projects.exchange.geojson import compacted, read_geojson
from qpcells.projects.exchange.hovernet import is_hovernet, read_hovernet
from qpcells.projects.exchange.labels import LABEL_SUFFIXES, read_labels
from qpcells.projects.exchange.points import TABLE_SUFFIXES, read_points
from qpcells.projects.exchange.xml_files import read_xml

_JSON_SUFFIXES = (".geojson", ".json")
_MALFORMED = (LookupError, TypeError, AttributeError, OverflowError, shapely.errors.ShapelyError)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        with np.errstate(invalid="ignore"):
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


def read_file(path: Path, type_info: Mapping[str, Any]) -> list[tuple[list[str], Imported]]:
    """Return each set of objects in a file, with the names that may tell its image, best first."""
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return [([image or path.name], points) for image, points in read_points(path).items()]
    if suffix not in (*_JSON_SUFFIXES, *LABEL_SUFFIXES, ".xml", ".zip", ".gz"):
        raise QpcellsError(
            f"{path} is in no format that qpcells imports. Give GeoJSON (also zipped), ASAP or "
            "Aperio XML, HoVer-Net JSON, a label image or a point CSV."
        )
    data = read_limited(path, MAX_IMPORT_BYTES)
    with _explained(path):
        if suffix == ".xml":
            return [([path.name], read_xml(data))]
        if suffix in LABEL_SUFFIXES:
            return [([path.name], read_labels(data, path))]
        if suffix != ".zip":
            data = _unpacked(gzip.GzipFile(fileobj=io.BytesIO(data))) if suffix == ".gz" else data  # type: ignore[arg-type]
            return [([path.name], _read_json(data, type_info))]
        archive = zipfile.ZipFile(io.BytesIO(data))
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
            raise ValueError(_TOO_LARGE)
        return [
            ([p.name, path.name], _read_json(archive.read(m), type_info)) for p, m in wanted.items()
        ]


_TOO_LARGE = f"it unpacks to over {MAX_IMPORT_BYTES // 10**6} MB"


def _unpacked(file: IO[bytes]) -> bytes:
    # Measuring first costs no memory, whatever the archive claims.
    if file.seek(MAX_IMPORT_BYTES + 1) > MAX_IMPORT_BYTES:
        raise ValueError(_TOO_LARGE)
    file.seek(0)
    return file.read()


def _read_json(data: bytes, type_info: Mapping[str, Any]) -> Imported:
    # Unlike orjson, this takes the bare NaN of QuPath 0.3 and 0.4.
    document = json.loads(data, object_hook=compacted)
    return read_hovernet(document, type_info) if is_hovernet(document) else read_geojson(document)
