"""The project file and the class list, which are JSON."""

import colorsys
import json
import math
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qpcells.core.classes import DEFAULT_CLASSES
from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, read_limited
from qpcells.core.images import Description, ImageEntry, Level, PixelSize, Scene
from qpcells.core.objects import Colour, pack_colour, unpack_colour

MAX_JSON_BYTES = 500_000_000
_MICROMETRE = "µm"
_FIRST_COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 224, 0), (0, 224, 224)]
_SHAPE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


def _damaged(path: Path, cause: str) -> QpcellsError:
    backup = path.with_name(path.name + ".backup")
    remedy = f"Restore it from {backup.name}" if backup.is_file() else "Restore it from a backup"
    return QpcellsError(f"Cannot read {path}: {cause}. {remedy}.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_limited(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise _damaged(path, "it is not valid JSON") from error
    if not isinstance(document, dict):
        raise _damaged(path, "it is not a file that QuPath wrote")
    return document


def json_bytes(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode()


def read_entries(document: Mapping[str, Any], path: Path) -> list[ImageEntry]:
    if "version" not in document and "lastID" not in document:
        raise QpcellsError(
            f"{path} is not a project of QuPath 0.2 or later. "
            "Import an older one into a new project, with QuPath's Add images command."
        )
    try:
        return [
            ImageEntry(
                id=int(image["entryID"]),
                name=str(image.get("imageName", image["entryID"])),
                builder=image["serverBuilder"],
                description=_description(image["serverBuilder"]),
                metadata=dict(image.get("metadata") or {}),
            )
            for image in document.get("images") or []
        ]
    except (*_SHAPE_ERRORS, RecursionError) as error:
        raise _damaged(path, "its list of images is not as QuPath writes it") from error


def _description(builder: Mapping[str, Any]) -> Description | None:
    if (stored := builder.get("metadata")) is None:
        inner = _description(builder["builder"]) if "builder" in builder else None
        return inner and inner.wrapped(builder)
    return stored_description(stored)


def stored_description(stored: Mapping[str, Any]) -> Description:
    """Read QuPath's JSON form of an image's metadata."""
    sides = [
        stored.get("pixelCalibration", {}).get(f"pixel{side}", {}) for side in ("Width", "Height")
    ]
    calibrated = all(
        side.get("unit") == _MICROMETRE and 0 < float(side["value"]) < math.inf for side in sides
    )
    return Description(
        width=int(stored["width"]),
        height=int(stored["height"]),
        pixel_size=PixelSize(*(float(side["value"]) for side in sides)) if calibrated else None,
        is_rgb=bool(stored.get("isRGB")),
        channels=tuple(str(channel.get("name")) for channel in stored.get("channels", [])),
        dtype=str(stored.get("pixelType", "UINT8")).lower(),
        size_z=int(stored.get("sizeZ", 1)),
        size_t=int(stored.get("sizeT", 1)),
        levels=tuple(
            Level(v["downsample"], v["width"], v["height"]) for v in stored.get("levels", [])
        ),
        magnification=stored.get("magnification"),
    )


def new_document(path: Path) -> dict[str, Any]:
    now = time.time_ns() // 10**6
    return {
        "version": "0.5.1",
        "createTimestamp": now,
        "modifyTimestamp": now,
        "uri": path.as_uri(),
        "lastID": 0,
        "images": [],
    }


def _channel_colour(seen: Description, number: int) -> Colour:
    if seen.channel_colours and (own := seen.channel_colours[number]):
        return own
    if len(seen.channels) == 1:
        return 255, 255, 255
    if number < len(_FIRST_COLOURS):
        return _FIRST_COLOURS[number]
    # Steps of the golden angle never return to a hue.
    red, green, blue = (
        round(255 * v) for v in colorsys.hsv_to_rgb((number * 0.382 - 1.07) % 1, 1, 1)
    )
    return red, green, blue


def new_image(entry_id: int, scene: Scene) -> dict[str, Any]:
    """Return a project's entry for an image in a slide file."""
    description = scene.description
    size = description.pixel_size
    sides = (
        [{"value": side, "unit": _MICROMETRE} for side in size]
        if size
        else [{"value": 1.0, "unit": "px"}] * 2
    )
    metadata = {
        "name": scene.name,
        "width": description.width,
        "height": description.height,
        "sizeZ": description.size_z,
        "sizeT": description.size_t,
        "channelType": "DEFAULT",
        "isRGB": description.is_rgb,
        "pixelType": description.dtype.upper(),
        "levels": [level._asdict() for level in description.levels],
        "channels": [
            {"name": name, "color": pack_colour(_channel_colour(description, number))}
            for number, name in enumerate(description.channels)
        ],
        "pixelCalibration": {
            "pixelWidth": sides[0],
            "pixelHeight": sides[1],
            "zSpacing": {"value": 1.0, "unit": "z-slice"},
            "timeUnit": "SECONDS",
            "timepoints": [],
        },
        "preferredTileWidth": min(512, description.width),
        "preferredTileHeight": min(512, description.height),
    }
    if description.magnification:
        metadata["magnification"] = description.magnification
    return {
        "serverBuilder": {
            "builderType": "uri",
            "providerClassName": scene.provider,
            "uri": scene.path.as_uri(),
            "args": list(scene.args),
            "metadata": metadata,
        },
        "entryID": entry_id,
        "randomizedName": str(uuid.uuid4()),
        "imageName": scene.name,
        "metadata": {},
    }


def read_classes(path: Path) -> dict[str, Colour]:
    """Return the classes that QuPath offers, with their colours."""
    if not exists(path):
        return {}
    try:
        listed = read_json(path).get("pathClasses") or []
        return {
            c["name"]: unpack_colour(c["color"]) for c in listed if c.get("name") and "color" in c
        }
    except _SHAPE_ERRORS as error:
        raise _damaged(path, "its list of classes is not as QuPath writes it") from error


def with_classes(path: Path, classes: Mapping[str, Colour]) -> bytes | None:
    """Return the class list with `classes` appended, or None if it has them all."""
    document = read_json(path) if exists(path) else {}
    listed = document.get("pathClasses") or []
    # QuPath shows its default classes only while the list is empty.
    wanted = classes if listed else {**DEFAULT_CLASSES, **classes}
    present = {listing.get("name") for listing in listed}
    added = [{"name": n, "color": pack_colour(c)} for n, c in wanted.items() if n not in present]
    return json_bytes({**document, "pathClasses": listed + added}) if added else None
