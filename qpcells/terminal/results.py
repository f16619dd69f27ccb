"""Each command's result, for people."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from qpcells.core.classes import UNCLASSIFIED
from qpcells.terminal.output import DRY_RUN, RELOAD, REOPEN, say, table

if TYPE_CHECKING:
    from qpcells.models.store import Model
    from qpcells.workflows.cells import CellsResult
    from qpcells.workflows.demo import DemoResult
    from qpcells.workflows.doctor import Finding
    from qpcells.workflows.importing import ImportResult
    from qpcells.workflows.infer import InferResult
    from qpcells.workflows.info import ProjectInfo
    from qpcells.workflows.metadata import MetadataResult
    from qpcells.workflows.new import NewResult
    from qpcells.workflows.undo import UndoResult


def show_new(result: NewResult) -> None:
    if result.added:
        say(f"Added {len(result.added)} image(s) to {result.path}.")
        if result.added[0].id > 1:
            say(REOPEN)


def show_info(result: ProjectInfo) -> None:
    say(f"{result.path}: {len(result.images)} image(s)")
    rows = [
        [
            str(image.id),
            image.name,
            image.width_px and f"{image.width_px} x {image.height_px}",
            image.pixel_size_um and f"{image.pixel_size_um:.4g}",
            *(image.objects.values() if image.objects else [None] * 5),
            ", ".join(f"{key}={value}" for key, value in image.metadata.items()),
        ]
        for image in result.images
    ]
    header = [
        "ID",
        "Image",
        "Pixels",
        "µm/px",
        "Annotations",
        "Detections",
        "Cells",
        "Tiles",
        "TMA cores",
    ]
    table([*header, "Metadata" if any(row[-1] for row in rows) else ""], rows)


def show_info_json(result: ProjectInfo) -> None:
    print(json.dumps({"images": [asdict(image) for image in result.images]}, indent=2))


def show_infer(result: InferResult) -> None:
    if not result.images:
        return
    classes = {name: 0 for plan in result.plans for name in plan.colours or [""]}
    totals = Counter(classes)
    for image in result.images:
        totals.update(image.counts)
    found, classes = totals.total(), dict(totals)
    say()
    if len(result.images) > 1:
        rows = [
            [
                i.name,
                f"{i.area_mm2:.2f}",
                sum(i.counts.values()),
                *(i.counts.get(c, 0) for c in classes),
            ]
            for i in result.images
        ]
        table(
            [
                "Image",
                "mm²",
                "Cells",
                *(name.rpartition(": ")[2] or UNCLASSIFIED for name in classes),
            ],
            rows,
        )
        say()
    table(
        ["Class", "Cells", "Share"],
        [
            *([name or UNCLASSIFIED, n, f"{n / (found or 1):.1%}"] for name, n in totals.items()),
            ["All", found, ""],
        ],
    )
    say()
    for image in result.images:
        if image.positive_share is not None:
            h_score = "" if image.h_score is None else f", H-score {image.h_score:.0f}"
            say(f"{image.name}: {image.positive_share:.1%} positive{h_score}")
    area = sum(image.area_mm2 for image in result.images)
    say(
        f"Wrote {found:,} cells from {area:.3g} mm² of {len(result.images)} image(s) in "
        f"{result.seconds:.1f} s."
    )
    replaced, kept = sum(i.replaced for i in result.images), sum(i.kept for i in result.images)
    if replaced or kept:
        say(
            f"Replaced {replaced:,} untouched cells, and kept {kept:,} that a person changed, "
            "added, deleted or reviewed."
        )
    say(RELOAD)


def show_cells(result: CellsResult) -> None:
    if result.files:
        where = (
            result.files[0]
            if len(result.files) == 1
            else f"{len(result.files)} files in {result.files[0].parent}"
        )
        say(f"Wrote {result.cells:,} cells to {where}.")


def show_import(result: ImportResult, dry_run: bool) -> None:
    if result.images:
        rows = [
            [i.file.name, i.name, i.annotations, i.detections, i.already_there]
            for i in result.images
        ]
        table(["File", "Image", "Annotations", "Detections", "Already there"], rows)
        say(DRY_RUN if dry_run else RELOAD)


def show_metadata(result: MetadataResult, dry_run: bool) -> None:
    keys = sorted({key for values in result.values.values() for key in values})
    table(
        ["Image", *keys], [[name, *map(values.get, keys)] for name, values in result.values.items()]
    )
    say(
        DRY_RUN
        if dry_run
        else f"Changed {result.changed:,} value(s). {REOPEN if result.changed else ''}".strip()
    )


def show_undo(result: UndoResult) -> None:
    if not result.files:
        return
    say(f"Took back `{result.command}` of {result.time}.")
    for file in result.files:
        outcome = "as it was before" if file.exactly else "later edits were kept"
        say(
            f"{file.what}: {outcome}"
            + (
                f", with {file.kept:,} of ours that a person changed or reviewed"
                if file.kept
                else ""
            )
        )
    say(REOPEN if result.command in ("new", "metadata") else RELOAD)


def show_scripts(copied: list[Path]) -> None:
    say(
        f"Copied {len(copied)} scripts to {copied[0].parent}. QuPath lists them under Automate > "
        "Project scripts:"
    )
    for path in copied:
        say(f"  {path.stem}")


def show_models(models: list[Model]) -> None:
    for card in (model.card for model in models):
        say(
            f"{card.name}: the {card.recipe} network, for {card.stain} at {card.pixel_size_um} "
            "µm/px"
        )
        named = (
            name + (f" (PPV {card.ppv[name]:.2f})" if name in card.ppv else "")
            for name in card.classes
        )
        say(f"Classes  {', '.join(named) or 'none'}")
        say(f"Tissue   {card.tissue}")
        say(f"Licence  {card.licence}")
        say()
        if not card.training_data:
            continue
        rows = []
        for data in card.training_data:
            scores = card.validation.get(data["dataset"], {})
            figures = [
                f"{scores[name]:.3f}" if name in scores else None for name in ("detection F1", "PQ")
            ]
            rows.append(
                [
                    data["dataset"],
                    data["credit"],
                    data["licence"],
                    data.get("training_nuclei"),
                    data.get("validation_nuclei"),
                    *figures,
                ]
            )
        table(["Dataset", "Labelled by", "Licence", "Trained on", "Validated on", "F1", "PQ"], rows)
        say()
        scored = [
            name
            for name, scores in card.validation.items()
            if any(f"F1 {c}" in scores for c in card.classes)
        ]
        by_class = [
            [
                c,
                *(
                    f"{card.validation[d][f'F1 {c}']:.3f}"
                    if f"F1 {c}" in card.validation[d]
                    else None
                    for d in scored
                ),
            ]
            for c in card.classes
        ]
        if scored:
            table(["Validation F1", *scored], by_class)
            say()


def show_models_json(models: list[Model]) -> None:
    print(json.dumps({"models": [asdict(model.card) for model in models]}, indent=2))


def show_findings(findings: list[Finding]) -> None:
    for finding in findings:
        say(f"{'ok ' if finding.ok else 'FIX'}  {finding.subject}: {finding.detail}")
    if not all(finding.ok for finding in findings):
        raise typer.Exit(1)


def show_demo(result: DemoResult) -> None:
    show_infer(result.inference)
    say(
        "The H&E slide is synthetic and the IHC picture's scale is assumed, so these counts say "
        "nothing about accuracy."
    )
    say(f"Project  {result.project}")
    say(f"Pictures {result.overlay} and {result.ihc_overlay.name}")
