"""How much a few clicked fields teach, on EndoNuke, which `he-nuclei` has never seen.

    python -m benchmarks.learning [--fields 3 6 12] [--choice uncertain random] [--minutes 2]

The `train` tiles, of 100 µm each, form a project. The dataset's own points stand in for a
pathologist's clicks in the chosen fields. Scores are on its `test` tiles.
"""

import argparse
import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np
import shapely

import qpcells
from benchmarks.support import DATA
from qpcells.core.objects import Annotation
from qpcells.datasets.labelled import TRAIN, LabelledImage
from qpcells.datasets.opening import read_dataset
from tests.support import Study

DATASET = DATA / "ihc/endonuke"
CLASS_MAP = """label,class
epithelium,Epithelial
stroma,Connective
stroma,Lymphocyte
stroma,Plasma cell
other,Neutrophil
other,Eosinophil
"""


def click_fields(
    study: Study, images: list[LabelledImage], choice: str, count: int, seed: int
) -> int:
    if choice == "uncertain":
        placed = qpcells.review(study.path, uncertain=count, random=0, dry_run=True).fields
        fields = {field.image.removesuffix(".jpg"): field.annotation.shape for field in placed}
    else:
        rows = np.random.default_rng(seed).permutation(len(images))[:count]
        fields = {
            images[row].id: shapely.box(0, 0, *images[row].rgb().shape[1::-1]) for row in rows
        }
    clicks = 0
    for number, image in enumerate(images):
        if image.id in fields:
            labels = image.labels()
            inside = shapely.intersects_xy(fields[image.id], *labels.xy_px.T)
            with study.person(number) as edit:
                edit.add_annotation(Annotation(fields[image.id], "Training"))
            for name in set(np.array(labels.names)[inside].tolist()):
                study.click(labels.xy_px[inside & (np.array(labels.names) == name)], name, number)
            with study.person(number) as edit:
                edit.removed_cells[:] = True
            clicks += inside.sum()
    return clicks


def scores(model: object, split: str, class_map: Path | None = None) -> str:
    (figures,) = qpcells.evaluate(DATASET, model=model, split=split, class_map=class_map).figures[
        "models"
    ]
    by_label = {
        label: figures["classes"][name]["f1"] for label, name in figures["labels_mean"].items()
    }
    # A class that the clicks never showed scores zero; it does not drop out of the mean.
    each = [by_label.get(label, 0) for label in ("stroma", "epithelium", "other")]
    return (
        f"detection F1 {figures['detection']['f1']:.3f}, mean class F1 {np.mean(each):.3f} "
        f"{np.round(each, 3)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fields", type=int, nargs="+", default=[3, 6, 12])
    parser.add_argument("--choice", nargs="+", default=["uncertain", "random"])
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", default="test", help="Settings are chosen with `train`.")
    options = parser.parse_args()
    images = sorted(
        (i for i in read_dataset(DATASET) if i.split == TRAIN), key=lambda i: i.pixel_size_um
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "map.csv").write_text(CLASS_MAP)
        print("he-nuclei:", scores("he-nuclei", options.split, folder / "map.csv"), flush=True)
        for size in sorted({image.pixel_size_um for image in images}):
            files = [DATASET / TRAIN / f"{i.id}.jpg" for i in images if i.pixel_size_um == size]
            qpcells.new(folder / "start", files, type="ihc", pixel_size_um=size)
        qpcells.infer(folder / "start", model="he-nuclei", backend="builtin")
        for count in options.fields:
            for choice in options.choice:
                study = Study(
                    shutil.copytree(folder / "start", folder / f"{choice}{count}")
                    / "project.qpproj"
                )
                clicks = click_fields(study, images, choice, count, options.seed)
                (trained,) = qpcells.train(
                    study.path, study.folder / "model", start="he-nuclei", minutes=options.minutes
                ).models
                about = trained.card.training
                print(
                    f"{count} {choice} fields, {clicks} clicks: "
                    f"{scores(trained.path, options.split)}; "
                    f"step {about['best_step']} of {about['steps']}, "
                    f"{about['share_waiting_for_data']:.1%} waiting for data",
                    flush=True,
                )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main()
