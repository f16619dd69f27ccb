"""Train the paper's four detectors on the data of ihc-lymphocytes, and compare all five on `test`.

python -m benchmarks.lymphocytes train FOLDER [--recipe NAME] [--minutes M]
python -m benchmarks.lymphocytes score FOLDER [--recipe NAME]
python -m benchmarks.lymphocytes speed FOLDER [--mm2 A]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

import qpcells
from benchmarks import support
from benchmarks.support import DATA
from qpcells.core.classes import LYMPHOCYTE
from qpcells.core.stains import H_DAB, OPTICAL_DENSITY
from qpcells.datasets.folder import FolderWriter, read_folder
from qpcells.datasets.labelled import TEST, TRAIN, VALIDATION, LabelledImage, Labels
from qpcells.models.devices import choose_device
from qpcells.models.store import POINT_RECIPES, open_model
from qpcells.training.ihc_lymphocytes import COUNTED, OUTLINED, Data

SHIPPED = "ihc-lymphocytes"
LABORATORIES = {
    # haematoxylin and DAB amounts, DAB's colour, blur in µm, scale, JPEG quality
    "as scanned": (1, 1, None, 0, 1, 0),
    "pale": (0.55, 0.6, None, 0, 1, 0),
    "dark": (1.6, 1.4, None, 0, 1, 0),
    "weak DAB, strong counterstain": (1.5, 0.6, None, 0, 1, 0),
    "ochre DAB": (0.8, 0.9, (0.15, 0.45, 0.88), 0, 1, 70),
    "red-brown DAB": (1, 1.1, (0.3, 0.7, 0.65), 0, 1, 70),
    "out of focus": (1, 1, None, 0.7, 1, 0),
    "shrunken": (1, 1, None, 0.3, 0.85, 50),
    "swollen": (1, 1, None, 0.3, 1.15, 50),
}
_OTHER_SETS = ("lyon19_rois_unlabelled", "endonuke", "bcdata_ki67", OUTLINED, COUNTED)
_DAB_FREE_UM, _DAB_DENSITY = 10, 0.15


def write(folder: Path, images: list[tuple[LabelledImage, np.ndarray, Labels]]) -> Path:
    if not (folder / "manifest.csv").exists():
        folder.mkdir(parents=True, exist_ok=True)
        writer = FolderWriter(folder)
        for image in images:
            writer.add(*image)
        writer.finish({})
    return folder


def training_set(folder: Path) -> Path:
    if (folder / "manifest.csv").exists():
        return folder
    data, images = Data.read(DATA, choose_device()), []
    for split, side in ((TRAIN, data.training), (VALIDATION, data.validation)):
        for image in (image for own in side.values() for image in own):
            labels = image.labels()
            cells = labels.count or len(labels.names)
            kind = "artifact" if not cells else "clusters" if cells > 10 else "regular"
            labels = replace(labels, names=[LYMPHOCYTE] * len(labels.names))
            images.append(
                (
                    replace(image, split=split, metadata={"kind": kind, "stain": "ihc"}),
                    image.rgb(),
                    labels,
                )
            )
    for number, field in enumerate(data.restained + data.from_fluorescence):
        image = replace(
            images[0][0],
            id=f"rendered-{number}",
            patient="rendered",
            pixel_size_um=0.5,
            metadata={"kind": "rendered", "stain": "ihc"},
        )
        labels = Labels(
            field.xy_px.astype(float), [LYMPHOCYTE] * len(field.xy_px), known=field.known
        )
        images.append((image, field.rgb, labels))
    return write(folder, images)


def tests(name: str) -> list[LabelledImage]:
    return [image for image in read_folder(DATA / "ihc" / name) if image.split == TEST]


def unmixed(rgb: np.ndarray) -> np.ndarray:
    return OPTICAL_DENSITY[rgb] @ np.linalg.inv(H_DAB.matrix())


def laboratories(folder: Path) -> Path:
    """Simulate other laboratories on NuClick's test patches."""
    images = []
    for number, (name, (blue, brown, colour, blur_um, scale, quality)) in enumerate(
        LABORATORIES.items()
    ):
        stains = H_DAB.matrix()
        stains[1] = colour or stains[1]
        for image in tests(OUTLINED):
            density = np.maximum(unmixed(image.rgb()) * (blue, brown, 1) @ stains, 0)
            rgb = (255 * 10**-density).round().astype(np.uint8)
            if blur_um:
                rgb = cv2.GaussianBlur(rgb, (0, 0), blur_um / image.pixel_size_um)
            rgb = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
            if quality:
                encoded = cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])[
                    1
                ]
                rgb = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
            labels = image.labels()
            changed = replace(image, id=f"{image.id}-{number}", metadata={"laboratory": name})
            images.append((changed, rgb, Labels(labels.xy_px * scale, labels.names)))
    return write(folder, images)


def negatives(folder: Path) -> Path:
    """Gather LYSTO's empty patches, and the tissue of other sets that lies well away from DAB."""
    images = [
        (
            replace(
                i,
                metadata={
                    "kind": "artifact" if i.metadata["artefact"] else "negative",
                    "site": "LYSTO",
                },
            ),
            i.rgb(),
            i.labels(),
        )
        for i in tests(COUNTED)
        if i.labels().count == 0
    ]
    for image in (i for name in _OTHER_SETS for i in tests(name) if i.metadata.get("count") != "0"):
        rgb, px = image.rgb(), 1 / image.pixel_size_um
        blue, brown, _ = cv2.GaussianBlur(unmixed(rgb), (0, 0), px).transpose(2, 0, 1)
        unstained = ((brown < _DAB_DENSITY) | (brown < blue / 2)).astype(np.uint8)
        away = cv2.distanceTransform(unstained, cv2.DIST_L2, 5) > _DAB_FREE_UM * px
        known = away & (cv2.GaussianBlur(blue, (0, 0), 5 * px) > 0.05)
        if known.any():
            stretch = replace(image, metadata={"kind": "negative", "site": "others"})
            images.append((stretch, rgb, Labels(np.empty((0, 2)), [], known=known, count=0)))
    return write(folder, images)


def with_interval(value: float, interval: list[float], digits: int = 3) -> str:
    return f"{value:.{digits}f} ({interval[0]:.{digits}f} to {interval[1]:.{digits}f})"


def score(folder: Path, model: str | Path) -> None:
    def figures(source: Path) -> dict:
        return qpcells.evaluate(source, model=model).figures["models"][0]

    card = open_model(model).card
    stages = card.training.get("stages") or [card.training]
    print(
        f"{card.name}: {sum(s['steps'] for s in stages)} steps in "
        f"{sum(s['seconds'] for s in stages) / 60:.1f} min"
    )
    found = figures(DATA / "ihc" / OUTLINED)["detection"]
    print(
        f"  NuClick F1 {with_interval(found['f1'], found['f1_interval'], 4)}, precision "
        f"{found['precision']:.3f}, recall {found['recall']:.3f}"
    )
    bins = figures(DATA / "ihc" / COUNTED)["count_bins"]
    print(f"  LYSTO kappa {with_interval(bins['kappa'], bins['kappa_interval'], 4)}")
    for key, strata in figures(negatives(folder / "negatives"))["strata"].items():
        for value, own in strata["values"].items():
            empty = own["empty_regions"]
            print(
                f"  {key} {value}: {empty['false_cells']} false in {empty['area_mm2']:.3f} mm²,",
                with_interval(empty["per_mm2"], empty["per_mm2_interval"], 1),
                "per mm²",
            )
    strata = figures(laboratories(folder / "laboratories"))["strata"]["laboratory"]
    each = ", ".join(f"{name} {own['detection_f1']:.3f}" for name, own in strata["values"].items())
    print(
        "  Simulated laboratories: mean {mean:.4f}, SD {sd:.4f}, range {range:.3f}".format(
            **strata["detection_f1"]
        ),
        f"({each})",
        flush=True,
    )


def speed(models: list[str | Path], area_mm2: float) -> None:
    """Time the whole command on a JPEG pyramid of LYSTO's test patches, at 0.24 µm a pixel."""
    with tempfile.TemporaryDirectory() as name:
        blocks, slide = [image.rgb()[:256, :256] for image in tests(COUNTED)], Path(name, "CD3.tif")
        area = support.write_mosaic(slide, blocks, area_mm2, 0.24)
        for number, model in enumerate(models):
            project = qpcells.new(Path(name, str(number)), slide, type="ihc").path
            cost = support.qpcells("infer", project, "--model", model, "--backend", "builtin")
            print(
                f"{Path(model).stem:16} {area:.1f} mm² {cost}, {cost.cpu_s / area:.2f} CPU-s/mm²",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("train", "score", "speed"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipe", action="append", choices=(SHIPPED, *POINT_RECIPES))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--mm2", type=float, default=20)
    options = parser.parse_args()
    folder, names = options.folder, options.recipe or [SHIPPED, *POINT_RECIPES]
    models = [name if name == SHIPPED else folder / f"{name}.safetensors" for name in names]
    if options.job == "speed":
        speed(models, options.mm2)
    for name, model in zip(names, models, strict=True):
        if options.job == "score":
            score(folder, model)
        elif options.job == "train" and name != SHIPPED:
            trained = qpcells.train(
                training_set(folder / "set"), model, recipe=name, minutes=options.minutes
            ).models[0]
            print(name, trained.history.scores, trained.card.thresholds, flush=True)


if __name__ == "__main__":
    main()
