"""Run the chain from fluorescence to H&E on HEMIT's colon tiles, and score it on real H&E.

python -m benchmarks.teaching FOLDER labels rendered cyclegan same-section table nuclei sites
Each job goes on from what earlier ones left in FOLDER.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import tifffile

import qpcells
from benchmarks.fluorescence import cells_of
from benchmarks.support import DATA
from qpcells.datasets.labelled import TEST, TRAIN
from qpcells.evaluation.matching import match_points
from qpcells.evaluation.metrics import f1_score
from qpcells.projects.project import Project

HEMIT, LIZARD = DATA / "mxif/hemit_colon", DATA / "he/lizard"
T, B, EPITHELIAL = "Immune cells: Lymphocyte: T", "Immune cells: Lymphocyte: B", "Epithelial"
RULES = f"""
title = "T, B, epithelial, other"
first_match = true
[rivals]
t = "CD3"
b = "CD20"
[[class]]
name = "{T}"
when = "CD3"
[[class]]
name = "{B}"
when = "CD20"
[[class]]
name = "{EPITHELIAL}"
when = "PanCK"
[[class]]
name = "Other"
"""
FOLDS = {"folds": 5, "fold": 1}
LOOKS = ("rendered", "cyclegan", "same-section")


def project(folder: Path, split: str, kind: str) -> Path:
    """Make a project of one split's fluorescence or H&E, with its nuclei found."""
    if not (path := folder / f"{kind}-{split}").exists():
        rows = [
            r
            for r in csv.DictReader((HEMIT / "manifest.csv").read_text().splitlines())
            if r["split"] == split
        ]
        ending = ".he.jpg" if kind == "he" else ".ome.tif"
        qpcells.new(
            path, [HEMIT / split / (r["id"] + ending) for r in rows], type=kind, pixel_size_um=0.5
        )
        (path / "sheet.csv").write_text(
            "image,patient\n"
            + "".join(f"{r['id']}{ending},{r['patient_or_slide']}\n" for r in rows)
        )
        qpcells.metadata(path, path / "sheet.csv")
        qpcells.infer(path, backend="builtin")
    return path


def thresholds() -> str:
    """A model chose these from the training tiles' pooled histograms.

    Each tile's contrast was stretched, so where PanCK is nowhere dark it shows only background.
    """
    rows = ["image,marker,threshold", "*,CD3,40", "*,CD20,40", "*,PanCK,35"]
    for path in sorted(HEMIT.glob("*/*.ome.tif")):
        dark, bright = np.percentile(tifffile.imread(path)[3], (1, 99))
        rows += [f"{path.name},PanCK,256"] * int(dark > 0.15 * bright)
    return "\n".join(rows)


def labels(folder: Path, _: float) -> None:
    """Gate both splits, and carry the classes to the real H&E. The export freezes them."""
    folder.mkdir(exist_ok=True)
    (folder / "rules.toml").write_text(RULES)
    (folder / "thresholds.csv").write_text(thresholds())
    for split in (TEST, TRAIN):
        glowing, restained = (project(folder, split, kind) for kind in ("fluorescence", "he"))
        qpcells.gate(
            glowing,
            rules=folder / "rules.toml",
            thresholds=folder / "thresholds.csv",
            backend="builtin",
        )
        try:
            result, refused = qpcells.transfer(glowing, restained, backend="builtin"), 0
        except qpcells.PartlyFailedError as error:
            result, refused = error.result, len(error.errors)
        done = result.images
        counts = qpcells.export(
            restained, folder / f"same-section-{split}", images=[i.name for i in done]
        ).labels
        print(
            f"{split}: {len(done)} tiles line up and {refused} are refused;",
            f"{sum(i.matched for i in done) / sum(i.nuclei for i in done):.1%} of nuclei match,",
            f"at a median of {np.median([i.median_um for i in done]):.2f} µm: {dict(counts)}",
        )


def chain(folder: Path, minutes: float, look: str) -> None:
    out, like = folder / look, project(folder, TRAIN, "he") if look == "cyclegan" else None
    rules = {"rules": folder / "rules.toml", "thresholds": folder / "thresholds.csv"}
    scores = qpcells.teach(
        project(folder, TRAIN, "fluorescence"),
        out,
        like=like,
        narrow=True,
        minutes=minutes,
        announce=print,
        **rules,
        **FOLDS,
    ).scores
    for name, figures in scores.items():
        (model,) = figures["models"]
        print(
            f"{look} {name}: mean class F1 {model['mean_class_f1']:.3f}",
            model["detection"] and model["detection"]["f1"],
        )
    qpcells.train(
        out / "virtual", out / "compact", minutes=minutes, folds_file=out / "folds.json", **FOLDS
    )


def same_section(folder: Path, minutes: float) -> None:
    out, source = folder / "same-section", folder / "same-section-train"
    shared = {"minutes": minutes, "folds_file": folder / "rendered/folds.json", **FOLDS}
    qpcells.train(
        source,
        out / "segmenter",
        recipe="hovernet-narrow",
        class_map=folder / "rendered/one-class.csv",
        **shared,
    )
    qpcells.train(source, out / "classifier", recipe="resnet18", **shared)
    qpcells.train(source, out / "compact", **shared)


def systems(out: Path) -> dict[str, dict[str, Path]]:
    segmenter, classifier, compact = (
        out / f"{n}.fold1.safetensors" for n in ("segmenter", "classifier", "compact")
    )
    return {
        "HoVer-Net and ResNet-18": {"model": segmenter, "classifier": classifier},
        "compact": {"model": compact},
    }


def table(folder: Path, _: float) -> None:
    for look in LOOKS:
        for name, models in systems(folder / look).items():
            (model,) = qpcells.evaluate(
                folder / "same-section-test", split=TRAIN, **models
            ).figures["models"]
            row = dict(zip(model["confusion"]["true"], model["confusion"]["counts"], strict=True))
            print(f"{look}, {name}: detection F1 {model['detection']['f1']:.3f}")
            for kind, own in model["classes"].items():
                hits = row[kind][model["confusion"]["predicted"].index(kind)]
                figures = {**own, "recall": hits / max(own["labels"], 1)}
                shown = (f"{n} {figures[n]:.4f}" for n in ("ppv", "recall", "f1", "prevalence"))
                print(f"  {kind:28}", *shown, flush=True)


def nuclei(folder: Path, _: float) -> None:
    """Compare the nuclei found on DAPI with those found on virtual H&E of the test tiles."""
    glowing = project(folder, TEST, "fluorescence")
    for look, model in (("rendered", None), ("cyclegan", folder / "cyclegan/look.safetensors")):
        virtual = qpcells.stain(glowing, folder / look / "virtual-test", model=model).project
        qpcells.infer(virtual, fresh=True, backend="builtin")
        matches = [
            match_points(
                cells_of(glowing, n).nuclei.centroids(), cells_of(virtual, n).index.xy_px, 6
            )
            for n in range(len(Project(glowing).images))
        ]
        counts = np.sum([(m.pairs, m.labels, m.predictions) for m in matches], axis=0)
        print(f"{look}: F1 {f1_score(*counts):.4f}")


def sites(folder: Path, minutes: float) -> None:
    """Score the models that learned from CycleGAN H&E on Lizard, whose labels name only parents."""
    out = folder / "cyclegan"
    if not list(out.glob("site.*.html")):
        qpcells.train(
            LIZARD,
            out / "site",
            recipe="cyclegan",
            like=out / "virtual",
            per="site",
            minutes=2 * minutes,
        )
    (names := out / "lizard.csv").write_text(
        "label,class\n"
        + "".join(f"{n},Other\n" for n in ("connective", "plasma", "neutrophil", "eosinophil"))
    )
    for translation in (None, "macenko", out / "site"):
        for name, models in systems(out).items():
            (model,) = qpcells.evaluate(
                LIZARD, translate=translation, class_map=names, by="site", **models
            ).figures["models"]
            for site, own in model["strata"]["site"]["values"].items():
                bound, lift = own["ppv"], own["normalised_ppv"]
                print(
                    f"{Path(translation or 'none').name}, {name}, {site}:",
                    f"detection F1 {own['detection_f1']:.3f},",
                    f"T PPV <= {bound[T]:.3f} ({lift[T]:.2f}x),",
                    f"B <= {bound[B]:.3f} ({lift[B]:.2f}x),",
                    f"epithelial PPV {bound[EPITHELIAL]:.3f}",
                    flush=True,
                )


def main() -> None:
    jobs = {
        "labels": labels,
        "rendered": lambda *given: chain(*given, "rendered"),
        "cyclegan": lambda *given: chain(*given, "cyclegan"),
        "same-section": same_section,
        "table": table,
        "nuclei": nuclei,
        "sites": sites,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("job", choices=jobs, nargs="+")
    parser.add_argument("--minutes", type=float, default=4, help="for each network")
    options = parser.parse_args()
    for job in options.job:
        jobs[job](options.folder.absolute(), options.minutes)


if __name__ == "__main__":
    main()
