"""Our versioned `.npz` files, which hold cell indexes and plain arrays."""

import zipfile
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from qpcells.core.cells import CellIndex
from qpcells.core.errors import QpcellsError
from qpcells.core.files import open_large, replacing

FORMAT_VERSION = 1


def require_known_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise QpcellsError(f"{path} was written by a newer qpcells. Upgrade qpcells to go on.")


def save_arrays(path: Path, parts: Mapping[str, CellIndex | np.ndarray]) -> None:
    arrays: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for name, part in parts.items():
        if isinstance(part, CellIndex):
            arrays |= {
                f"{name}.{column.name}": getattr(part, column.name) for column in fields(part)
            }
        else:
            arrays[name] = part
    with replacing(path) as partial, open_large(partial) as file:
        np.savez(file, allow_pickle=False, **arrays)


def load_arrays(path: Path, *names: str, optional: Collection[str] = ()) -> list[Any]:
    """Return the named arrays and cell indexes. An `optional` one that is absent is None."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            require_known_version(int(arrays["format_version"]), path)
            absent = set(optional) - {key.partition(".")[0] for key in arrays}
            return [None if name in absent else _part(arrays, name) for name in names]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise QpcellsError(
            f"Cannot read {path}, which tells our cells from a person's. Restore it from a backup. "
            "If you delete it instead, the cells that it describes count as another tool's."
        ) from error


def _part(arrays: Mapping[str, Any], name: str) -> CellIndex | np.ndarray:
    if name in arrays:
        return arrays[name]
    columns: dict[str, Any] = {
        column.name: arrays[f"{name}.{column.name}"] for column in fields(CellIndex)
    }
    columns["class_names"] = tuple(columns["class_names"].tolist())
    return CellIndex(**columns)
