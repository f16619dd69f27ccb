"""QuPath's `summary.json`: the object counts of a data file, stamped with that file's time."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from qpcells.core.classes import UNCLASSIFIED
from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageEntry
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.qpdata.objects import DETECTION_KINDS
from qpcells.projects.qpproj import json_bytes, read_json

SUMMARY_NAME = "summary.json"
KIND_LABELS = {
    "annotation": "Annotations",
    "detection": "Detections",
    "cell": "Cells",
    "tile": "Tiles",
    "tma_core": "TMA cores",
}


def _stamp(data_path: Path) -> int:
    return data_path.stat().st_mtime_ns // 10**6


def kind_counts(data: DataFile) -> dict[str, int]:
    counts = data.counts()
    return {kind: sum(n for (k, _), n in counts.items() if k == kind) for kind in KIND_LABELS}


def summary_bytes(image: ImageEntry, data: DataFile, data_path: Path) -> bytes:
    annotations: Counter[str] = Counter()
    detections: Counter[str] = Counter()
    for (kind, name), count in data.counts().items():
        if kind == "annotation" or kind in DETECTION_KINDS:
            (annotations if kind == "annotation" else detections)[name or UNCLASSIFIED] += count
    kinds = {KIND_LABELS[kind]: count for kind, count in kind_counts(data).items() if count}
    summary = {
        "timestamp": _stamp(data_path),
        "imageType": data.type_constant,
        "hierarchy": {
            "nObjects": sum(kinds.values()) + 1,
            "objectTypeCounts": {"Root objects": 1, **kinds},
            "annotationClassificationCounts": annotations,
            "detectionClassificationCounts": detections,
        },
    }
    if known := image.description:
        sizes = {"sizeC": len(known.channels), "sizeZ": known.size_z, "sizeT": known.size_t}
        summary["server"] = {"width": known.width, "height": known.height, **sizes}
    return json_bytes(summary)


def summarised_counts(data_path: Path) -> dict[str, int] | None:
    """Return the counts by kind if the summary was made from the data file as it is now."""
    with suppress(QpcellsError, OSError, LookupError, TypeError, ValueError):
        summary = read_json(data_path.with_name(SUMMARY_NAME))
        counts = dict(summary["hierarchy"]["objectTypeCounts"])
        known = set(counts) <= {"Root objects", *KIND_LABELS.values()}
        if known and summary["timestamp"] == _stamp(data_path):
            return {kind: int(counts.get(label, 0)) for kind, label in KIND_LABELS.items()}
    return None
