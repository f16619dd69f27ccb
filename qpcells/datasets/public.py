"""The layouts of public datasets, read as their makers released them."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import io as scipy_io

from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, read_limited
from qpcells.core.raster import paint_shapes
from qpcells.core.tables import read_table
from qpcells.datasets.labelled import (
    MAX_PICTURE_BYTES,
    PICTURE_SUFFIXES,
    LabelledImage,
    Labels,
    read_picture,
    read_rgb,
    split_named,
)
from qpcells.projects.exchange.labels import LABEL_SUFFIXES, load_labels
from qpcells.projects.exchange.xml_files import read_xml

LIZARD: tuple[str, ...] = (
    "",
    "neutrophil",
    "epithelial",
    "lymphocyte",
    "plasma",
    "eosinophil",
    "connective",
)
CONSEP = (
    "",
    "other",
    "inflammatory",
    "healthy_epithelial",
    "malignant_epithelial",
    "fibroblast",
    "muscle",
    "endothelial",
)
PANNUKE = ("neoplastic", "inflammatory", "connective", "dead", "epithelial")
_MASK_FOLDER = re.compile(r"(?i).*(mask|label|instance|annotation|ground.?truth|\bgt\b)")
_MASK_ENDING = re.compile(r"(?i)[._ -](masks?|labels?|inst|instances|seg|gt)$")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except QpcellsError:
        raise
    except Exception as error:  # each format's library has errors of its own
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise QpcellsError(f"Cannot read {path}: {cause}. Copy the dataset again.") from error


def with_pictures(
    folder: Path, label_files: list[Path], suffixes: Sequence[str] = PICTURE_SUFFIXES
) -> Iterator[tuple[Path, Path]]:
    """Pair each label file with the picture of its name that lies nearest in the folder tree."""
    pictures: dict[str, list[Path]] = {}
    for path in set(folder.rglob("*")) - set(label_files):
        if path.suffix.lower() in suffixes and "overlay" not in path.parent.name.lower():
            pictures.setdefault(path.stem.casefold(), []).append(path)
    for file in label_files:
        found = pictures.get(file.stem.casefold()) or pictures.get(
            _MASK_ENDING.sub("", file.stem).casefold()
        )
        if not found:
            raise QpcellsError(
                f"{file} has no picture of the same name under {folder}. Add it, or remove the "
                "file."
            )
        yield file, max(sorted(found), key=lambda path: len(set(path.parents) & set(file.parents)))


def _image(
    folder: Path, picture: Path, size_um: float, labels: Callable[[], Labels], **details: Any
) -> LabelledImage:
    split = split_named(picture.relative_to(folder.parent).parts[:-1])
    name = picture.relative_to(folder).with_suffix("").as_posix()
    details = {"patient": name, **details}
    return LabelledImage(
        name,
        pixel_size_um=size_um,
        rgb=partial(read_rgb, picture),
        labels=labels,
        split=split,
        **details,
    )


def _mat_labels(path: Path) -> Labels:
    with explained(path):
        mat = scipy_io.loadmat(path)
        instances = mat["inst_map"].astype(np.int64)
        if "class" in mat:
            ids, kinds, names = mat["id"].ravel(), mat["class"].ravel(), LIZARD
        else:
            ids, first = np.unique(instances, return_index=True)
            kinds, names = (
                (mat["type_map"].ravel()[first] if "type_map" in mat else 0 * ids),
                CONSEP,
            )  # type: ignore[assignment]
        return Labels.of_instances(
            instances, {int(i): names[int(k)] for i, k in zip(ids, kinds, strict=True)}
        )


def read_mats(folder: Path, files: list[Path], size_um: float | None) -> Iterator[LabelledImage]:
    """Lizard and CoNSeP."""
    sources: dict[str, str] = {}
    for path in folder.rglob("info.csv"):
        table = read_table(
            path, lambda cells: {"filename", "source"} <= set(cells), "Filename and Source"
        )
        sources |= dict(
            zip(
                *(table.column(table.header.index(key)) for key in ("filename", "source")),
                strict=True,
            )
        )
    for file, picture in with_pictures(folder, files):
        with explained(file):
            lizard = "class" in [name for name, *_ in scipy_io.whosmat(file)]
        details: dict[str, Any] = {"metadata": {"site": file.stem.split("_")[0]}} if lizard else {}
        # Only DigestPath's sources name a slide; the others name a whole dataset.
        if file.stem.startswith("dpath") and file.stem in sources:
            details["patient"] = sources[file.stem]
        yield _image(
            folder,
            picture,
            size_um or (0.5 if lizard else 0.25),
            partial(_mat_labels, file),
            **details,
        )


def _row(path: Path, index: int | None = None) -> np.ndarray:
    """Read one patch of an array that may be larger than memory."""
    with explained(path):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        return array if index is None else np.array(array[index])


def _patch(path: Path, index: int) -> np.ndarray:
    return _row(path, index).astype(np.uint8)


def _conic_labels(path: Path, index: int) -> Labels:
    with explained(path):
        instances, kinds = np.moveaxis(_row(path, index).astype(np.int64), 2, 0)
        ids, first = np.unique(instances, return_index=True)
        return Labels.of_instances(
            instances, {int(i): LIZARD[k] for i, k in zip(ids, kinds.ravel()[first], strict=True)}
        )


def _pannuke_labels(path: Path, index: int) -> Labels:
    layers = _row(path, index)[..., : len(PANNUKE)].astype(np.int64)
    kinds = (layers > 0).argmax(axis=2)
    # Each class numbers its nuclei by itself.
    instances = np.take_along_axis(layers, kinds[..., None], 2)[..., 0] * len(PANNUKE) + kinds
    return Labels.of_instances(
        instances, {int(i): PANNUKE[i % len(PANNUKE)] for i in np.unique(instances)}
    )


def read_arrays(folder: Path, files: list[Path], size_um: float | None) -> Iterator[LabelledImage]:
    """CoNIC and PanNuke: `files` are their `images.npy`."""
    partners = [path for name in ("labels.npy", "masks.npy") for path in folder.rglob(name)]
    for file in files:
        if not partners:
            raise QpcellsError(f"{file} has no labels.npy or masks.npy with it. Add that file.")
        partner = max(
            partners,
            key=lambda path: (
                len(set(path.parents) & set(file.parents)),
                path.parent.name == file.parent.name,
            ),
        )
        images, masks = _row(file).shape, _row(partner).shape
        if (
            len(images) != 4
            or images[3] != 3
            or masks[:3] != images[:3]
            or masks[3:] not in ((2,), (6,))
        ):
            raise QpcellsError(
                f"{file} and {partner} have the shapes {images} and {masks}, which are not "
                "CoNIC's or PanNuke's. Copy the dataset again."
            )
        conic, place = masks[3] == 2, file.parent.relative_to(folder)
        names, organs = [f"{(place / 'patch').as_posix()}_{n}" for n in range(images[0])], None
        if exists(path := file.with_name("patch_info.csv")):
            names = read_table(path, lambda cells: "patch_info" in cells, "patch_info").column(0)
        if exists(path := file.with_name("types.npy")):
            organs = _row(path)
        if len(names) != images[0] or (organs is not None and len(organs) != images[0]):
            raise QpcellsError(
                f"{file.parent} does not name each of its {images[0]} patches. Copy the dataset "
                "again."
            )
        for index, name in enumerate(names):
            named = conic and "-" in name
            yield LabelledImage(
                id=name,
                patient=name.rpartition("-")[0] if named else name,  # patches of one image overlap
                pixel_size_um=size_um or (0.5 if conic else 0.25),
                rgb=partial(_patch, file, index),
                labels=partial(_conic_labels if conic else _pannuke_labels, partner, index),
                split=split_named(place.parts),
                metadata={"site": name.split("_")[0]}
                if named
                else {}
                if organs is None
                else {"organ": str(organs[index])},
            )


def _xml_labels(path: Path, picture: Path) -> Labels:
    with explained(path):
        shapes = [
            f.shape
            for f in read_xml(read_limited(path, MAX_PICTURE_BYTES)).features
            if f.shape.area
        ]
        return Labels.of_instances(
            paint_shapes(np.array(shapes, object), *read_picture(picture).shape[:2])
        )


def read_xmls(folder: Path, files: list[Path], size_um: float | None) -> Iterator[LabelledImage]:
    """MoNuSeg, whose files are named after the patient's barcode."""
    for file, picture in with_pictures(folder, files):
        with file.open("rb") as text:
            stated = re.search(rb'MicronsPerPixel="(0[.,]\d*[1-9]\d*)"', text.read(1000))
        size = size_um or (float(stated[1].replace(b",", b".")) if stated else 0.25)
        patient = file.stem[:12] if file.stem.startswith("TCGA-") else file.stem
        yield _image(folder, picture, size, partial(_xml_labels, file, picture), patient=patient)


def _mask_labels(path: Path) -> Labels:
    with explained(path):
        return Labels.of_instances(load_labels(read_limited(path, MAX_PICTURE_BYTES), path))


def mask_files(folder: Path) -> list[Path]:
    def is_mask(path: Path) -> bool:
        return any(map(_MASK_FOLDER.match, path.relative_to(folder).parts[:-1])) or bool(
            _MASK_ENDING.search(path.stem)
        )

    return sorted(
        p for p in folder.rglob("[!.]*") if p.suffix.lower() in LABEL_SUFFIXES and is_mask(p)
    )


def read_masks(folder: Path, files: list[Path], size_um: float | None) -> Iterator[LabelledImage]:
    """Pictures with label images or plain masks of the same names."""
    if not size_um:
        raise QpcellsError(
            f"The pictures and masks in {folder} have no pixel size. Pass --pixel-size."
        )
    for file, picture in with_pictures(folder, files):
        yield _image(folder, picture, size_um, partial(_mask_labels, file))
