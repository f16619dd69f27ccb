"""The results of the commands that teach H&E models, for people."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qpcells.terminal.output import DRY_RUN, RELOAD, say, table

if TYPE_CHECKING:
    from qpcells.workflows.stain import StainResult
    from qpcells.workflows.teach import TeachResult
    from qpcells.workflows.transfer import TransferResult


def show_stain(result: StainResult) -> None:
    if result.images:
        rows = [
            [i.name, "there already" if i.cells is None else i.cells, i.look] for i in result.images
        ]
        table(["Image", "Cells", "Virtual H&E"], rows)
        say(f"The project is {result.project}.")


def show_transfer(result: TransferResult, dry_run: bool) -> None:
    if not result.images:
        return
    rows = [
        [
            i.name,
            i.source,
            i.nuclei,
            i.matched,
            f"{i.median_um:.2f}",
            f"{i.high_um:.2f}",
            f"{i.degrees:.1f}°" + ", mirrored" * i.mirrored,
        ]
        for i in result.images
    ]
    table(["Image", "From", "Nuclei", "Matched", "Median error µm", "95% within", "Turned"], rows)
    if any(image.unconfirmed for image in result.images):
        say("These classes rest on unconfirmed thresholds.")
    say(DRY_RUN if dry_run else RELOAD)


def show_teach(result: TeachResult) -> None:
    def score(value: float | None) -> str | None:
        return None if value is None else f"{value:.3f}"

    rows = [
        [
            name,
            model["name"],
            score(model["detection"] and model["detection"]["f1"]),
            score(model["mean_class_f1"]),
        ]
        for name, figures in result.scores.items()
        for model in figures["models"]
    ]
    say()
    table(["Evaluation", "Model", "Detection F1", "Mean class F1"], rows)
    for origin in sorted({o for figures in result.scores.values() for o in figures["labelled_by"]}):
        say(f"The fluorescence labels are model-labelled, by {origin}.")
    say(f"The models are in {result.folder}, and each evaluation's page is under its scores.")
