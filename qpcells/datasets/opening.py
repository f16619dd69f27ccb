"""Recognise a dataset's layout."""

from collections.abc import Iterator
from pathlib import Path

from qpcells.core.errors import QpcellsError
from qpcells.core.images import PixelSize
from qpcells.datasets import asap, public
from qpcells.datasets.folder import MANIFEST, read_folder
from qpcells.datasets.labelled import LabelledImage


def read_dataset(folder: Path, pixel_size_um: float | None = None) -> list[LabelledImage]:
    """List a dataset's images. `pixel_size_um` overrides its own, or its makers' usual one."""
    if not folder.is_dir():
        raise QpcellsError(f"There is no project or dataset folder {folder}. Check the path.")
    images = _recognised(folder, pixel_size_um)
    for image in images:
        if not PixelSize(image.pixel_size_um, image.pixel_size_um).believable:
            raise QpcellsError(
                f"{image.id} in {folder} has a pixel size of {image.pixel_size_um:g} µm, which "
                "cannot be right. Pass --pixel-size."
            )
    return images


def _recognised(folder: Path, pixel_size_um: float | None) -> list[LabelledImage]:
    if (folder / MANIFEST).is_file():
        return read_folder(folder, pixel_size_um)
    if nested := sorted(path.parent.name for path in folder.glob(f"*/{MANIFEST}")):
        raise QpcellsError(
            f"{folder} holds whole datasets ({', '.join(nested)}). Name the ones that you mean."
        )
    layouts = (
        ("[!.]*.mat", public.read_mats),
        ("images.npy", public.read_arrays),
        ("[!.]*.[xX][mM][lL]", _read_xmls),
    )
    for pattern, read in layouts:
        if files := sorted(folder.rglob(pattern)):
            return list(read(folder, files, pixel_size_um))
    if files := public.mask_files(folder):
        return list(public.read_masks(folder, files, pixel_size_um))
    raise QpcellsError(
        f"{folder} holds no labels in a layout that qpcells knows. Give a QuPath project, an "
        "export, "
        "slides with ASAP XML, Lizard, CoNSeP, CoNIC, PanNuke or MoNuSeg as released, or "
        "folders of images and masks."
    )


def _read_xmls(folder: Path, files: list[Path], size_um: float | None) -> Iterator[LabelledImage]:
    return (asap.read_asap if asap.is_asap(files[0]) else public.read_xmls)(folder, files, size_um)
