"""The results of the commands that learn, for people."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from typing import TYPE_CHECKING

from qpcells.core.classes import UNCLASSIFIED
from qpcells.terminal.output import DRY_RUN, RELOAD, say, table

if TYPE_CHECKING:
    from qpcells.workflows.evaluate import EvaluateResult
    from qpcells.workflows.existing import UpdateResult
    from qpcells.workflows.export import ExportResult
    from qpcells.workflows.review import ReviewResult
    from qpcells.workflows.train import TrainResult


def _score(value: float | None) -> str | None:
    return None if value is None or math.isnan(value) else f"{value:.3f}"


def show_review(result: ReviewResult, dry_run: bool) -> None:
    if not result.fields:
        return
    table(
        ["Field", "Image", "Cells"],
        [[field.name, field.image, field.cells] for field in result.fields],
    )
    if dry_run:
        say(DRY_RUN)
        return
    say()
    say(
        "In QuPath, correct every cell in each field, select the field, and run 'Mark as reviewed'."
    )
    say(
        "Uncertain fields will teach `qpcells train`. Random ones never do: `qpcells evaluate` "
        "measures on them."
    )
    say(RELOAD)


def show_export(result: ExportResult) -> None:
    if result.labels:
        table(
            ["Class", "Labels"],
            [[name or "Unknown class", count] for name, count in result.labels.most_common()],
        )
        splits = ", ".join(f"{count:,} for {split}" for split, count in result.fields.items())
        say(
            f"Wrote {result.fields.total():,} field(s) to {result.folder}: {splits}. Check them "
            "in its contact-sheet.png."
        )


def show_train(result: TrainResult) -> None:
    for model in result.translations:
        kept = model.card.validation["validation"]["nucleus F1"]
        say(
            f"Wrote {model.path}, which keeps nuclei at F1 {kept:.3f}. Check its look in "
            f"{model.page.name}."
        )
    if not result.models:
        return
    say()
    if len(result.models) == 1:
        parts = result.models[0].card.validation
        names = dict.fromkeys(
            name for scores in parts.values() for name in scores if name != "nuclei"
        )
        table(
            ["", *parts],
            [[name, *(_score(scores.get(name)) for scores in parts.values())] for name in names],
        )
    else:
        tests = [trained.test or {} for trained in result.models]
        rows = []
        for name in dict.fromkeys(name for scores in tests for name in scores if name != "nuclei"):
            values = [scores[name] for scores in tests if name in scores]
            rows.append(
                [
                    name,
                    *(_score(s.get(name)) for s in tests),
                    _score(statistics.mean(values)),
                    _score(statistics.pstdev(values)),
                ]
            )
        table(
            ["On held-out patients", *(f"Fold {n + 1}" for n in range(len(tests))), "Mean", "SD"],
            rows,
        )
    say()
    for trained in result.models:
        say(f"Wrote {trained.path}, and its card {trained.page.name}.")


def show_evaluate(result: EvaluateResult) -> None:
    figures = result.figures
    for model in figures["models"]:
        say(
            f"{model['name']} on the {figures['split']} split: {model['regions']:,} region(s) of "
            f"{model['patients']:,} patient(s)"
        )
        rows = [
            [name, c["labels"], *(_score(c[key]) for key in ("f1", "ppv", "npv"))]
            for name, c in model["classes"].items()
        ]
        headline = []
        if figures["labels"]:
            table(["Class", "Labels", "F1", "PPV", "NPV"], rows)
            headline.append(
                ("Mean class F1", model["mean_class_f1"], model["mean_class_f1_interval"])
            )
        if bins := model["count_bins"]:
            headline.append(("Linear kappa of counts", bins["kappa"], bins["kappa_interval"]))
        if model["detection"]:
            headline.append(
                ("Detection F1", model["detection"]["f1"], model["detection"]["f1_interval"])
            )
        if model["outlines"]:
            headline.append(("PQ", model["outlines"]["pq"], model["outlines"]["pq_interval"]))
        for name, value, (low, high) in headline:
            say(
                f"{name} {_score(value) or 'n/a'}"
                + (f" (95% interval {low:.3f} to {high:.3f})" if _score(low) else "")
            )
        if empty := model["empty_regions"]:
            say(
                f"{empty['left_empty']:,} of {empty['regions']:,} empty region(s) were left "
                f"empty: {empty['per_mm2']:.1f} false cells per mm²"
            )
        for key, strata in model["strata"].items():
            if _score((f1 := strata["detection_f1"])["mean"]):
                say(
                    f"Detection F1 by {key}: mean {f1['mean']:.3f}, SD {f1['sd']:.3f}, range "
                    f"{f1['range']:.3f}"
                )
        say()
    say(f"Wrote {result.page} and {result.json}.")


def show_update(result: UpdateResult) -> None:
    if not result.images:
        return
    totals: Counter[str] = Counter()
    for image in result.images:
        totals.update(image.counts)
    table(
        ["Class", "Cells"], [[name or UNCLASSIFIED, count] for name, count in totals.most_common()]
    )
    say(f"Updated {totals.total():,} cells in {len(result.images)} image(s).")
    if kept := sum(image.kept for image in result.images):
        say(f"Left {kept:,} that a person corrected or reviewed.")
    say(RELOAD)
