"""The results of the report and the reader study, for people."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from qpcells.terminal.output import say, table

if TYPE_CHECKING:
    from qpcells.workflows.report import ReportResult
    from qpcells.workflows.study import NewStudy, StudyReport


def show_report(result: ReportResult) -> None:
    if not result.images:
        return
    for image in result.images:
        for flag in image.flags:
            say(f"{image.name}: {flag}")
    if result.corrected:
        rows = [
            [name, round(model), round(e.density), round(e.low), round(e.high), e.more_fields]
            for name, model, e in result.corrected
        ]
        table(
            ["Per mm²", "Model", "Corrected", "95% from", "To", "More fields to halve that"], rows
        )
    else:
        say(
            "The counts are unchecked. `qpcells review` places random fields that would measure "
            "their error."
        )
    say(f"Wrote {result.page} and {result.table.name}.")


def show_new_study(result: NewStudy) -> None:
    reference, model = (
        sum(getattr(r, n) is not None for r in result.regions) for n in ("reference", "model")
    )
    say(
        f"Drew {len(result.regions):,} region(s) for {len(result.readers)} reader(s). "
        f"{reference:,} have a reference count, and {model:,} a model's."
    )
    say(f"`qpcells study serve {result.folder}` prints the readers' links.")


def show_links(links: dict[str, str]) -> None:
    table(["Reader", "Link"], list(links.items()))
    say("Give each reader only their own link. Every answer is saved at once; Ctrl+C stops.")


def show_study_report(result: StudyReport) -> None:
    def row(name: str, found: dict[str, Any]) -> list[str]:
        return [
            name,
            *(
                f"{value:.3f}".replace("nan", "-")
                for value in (found["kappa"], *found["kappa_interval"])
            ),
        ]

    rows = [row(name, panel) for name, panel in result.figures["panels"].items()]
    rows += [row(f"{pair['first']} and {pair['second']}", pair) for pair in result.figures["pairs"]]
    table(["", "Kappa", "95% from", "To"], rows)
    say(f"Wrote {result.page}, {result.json.name} and {result.table.name}.")
