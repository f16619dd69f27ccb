"""Commands for multiplexed fluorescence."""

from typing import Annotated

import typer

import qpcells
from qpcells.commands.options import (
    Backend,
    DryRun,
    Images,
    MissingPixelSize,
    ProjectArgument,
    Regions,
    Rules,
    Slides,
    Thresholds,
)
from qpcells.terminal.output import run, say

app = typer.Typer()


@app.command()
def gate(
    project: ProjectArgument,
    rules: Rules = "immune",
    thresholds: Thresholds = None,
    compartment: Annotated[
        str | None,
        typer.Option(
            metavar="PART", help="nucleus, cytoplasm, membrane or cell; by default the rules say."
        ),
    ] = None,
    image: Images = None,
    region: Regions = None,
    slides: Slides = None,
    pixel_size: MissingPixelSize = None,
    dry_run: DryRun = False,
    backend: Backend = "auto",
) -> None:
    """Classify existing cells by marker thresholds and rules."""
    from qpcells.terminal.gating import show_gate

    run(
        lambda: qpcells.gate(
            project,
            rules=rules,
            thresholds=thresholds,
            compartment=compartment,
            images=image,
            regions=region,
            slides=slides,
            pixel_size_um=pixel_size,
            dry_run=dry_run,
            backend=backend,
        ),
        lambda result: show_gate(result, dry_run),
    )


@app.command()
def setup(
    tool: Annotated[str, typer.Argument(metavar="mesmer", help="The only tool so far.")],
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="A Python 3.10, if none is on the path.")
    ] = None,
) -> None:
    """Install deepcell in an environment of its own, for --model mesmer."""
    run(
        lambda: qpcells.setup(tool, python=python),
        lambda found: say(f"Mesmer will run under {found}."),
    )
