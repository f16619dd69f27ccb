"""Commands that teach H&E models from fluorescence."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import qpcells
from qpcells.commands.options import (
    Backend,
    Device,
    DryRun,
    Fold,
    Images,
    MissingPixelSize,
    Nuclear,
    ProjectArgument,
    Rules,
    Slides,
    Stratify,
    Thresholds,
)
from qpcells.terminal import results, teaching
from qpcells.terminal.output import run, say

if TYPE_CHECKING:
    from qpcells.workflows.stain import StainResult

app = typer.Typer()


@app.command()
def stain(
    project: ProjectArgument,
    out: Annotated[Path, typer.Option(metavar="PROJECT2", help="The project to make.")],
    model: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|macenko", help="A CycleGAN. With none, fluorescence is rendered."
        ),
    ] = None,
    nuclear: Nuclear = None,
    eosin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CHANNEL", help="Render this as eosin; by default the structural ones."
        ),
    ] = None,
    image: Images = None,
    slides: Slides = None,
    pixel_size: MissingPixelSize = None,
    device: Device = "auto",
) -> None:
    """Make virtual H&E slides, or give H&E another look."""
    from qpcells.terminal.bar import Bar

    def work() -> StainResult:
        with Bar() as bar:
            bar.begin(1)
            return qpcells.stain(
                project,
                out,
                model=model,
                nuclear=nuclear,
                eosin=eosin,
                images=image,
                slides=slides,
                pixel_size_um=pixel_size,
                device=device,
                progress=lambda share: bar.update("Staining", completed=share),
            )

    run(work, teaching.show_stain)


@app.command()
def transfer(
    source: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="The project whose cells have classes.")
    ],
    target: Annotated[
        Path,
        typer.Argument(
            metavar="TARGET", help="The same sections, restained, with their nuclei found."
        ),
    ],
    image: Images = None,
    dry_run: DryRun = False,
    backend: Backend = "auto",
) -> None:
    """Carry classes to the same nuclei in a restained section."""
    run(
        lambda: qpcells.transfer(source, target, images=image, dry_run=dry_run, backend=backend),
        lambda result: teaching.show_transfer(result, dry_run),
    )


@app.command()
def teach(
    project: ProjectArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where everything goes.")],
    rules: Rules = "immune",
    thresholds: Thresholds = None,
    like: Annotated[
        Path | None,
        typer.Option(
            metavar="SOURCE", help="Real H&E for a CycleGAN to imitate; else it is rendered."
        ),
    ] = None,
    real: Annotated[
        Path | None, typer.Option(metavar="SOURCE", help="Labelled real H&E to evaluate on.")
    ] = None,
    translate_sites: Annotated[
        bool,
        typer.Option("--translate-sites", help="Also evaluate through a CycleGAN for each site."),
    ] = False,
    folds: Annotated[int, typer.Option(metavar="N", help="Of patients.")] = 5,
    fold: Fold = None,
    stratify: Stratify = None,
    narrow: Annotated[
        bool, typer.Option("--narrow", help="Use networks that a CPU can train.")
    ] = False,
    minutes: Annotated[
        float | None, typer.Option(metavar="M", help="The longest that each network may take.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Run the chain from fluorescence to H&E models. Run it again to resume."""
    run(
        lambda: qpcells.teach(
            project,
            out,
            rules=rules,
            thresholds=thresholds,
            like=like,
            real=real,
            translate_sites=translate_sites,
            folds=folds,
            fold=fold,
            stratify=stratify,
            narrow=narrow,
            minutes=minutes,
            device=device,
            announce=lambda step: say(f"Step     {step}"),
        ),
        teaching.show_teach,
    )


@app.command()
def convert(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT", help="Of HoVer-Net, or of Remedios et al.")
    ],
    out: Annotated[Path, typer.Argument(metavar="MODEL", help="The model file to write.")],
    pixel_size: Annotated[
        float | None, typer.Option(metavar="UM", help="That at which it was trained.")
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", metavar="NAME", help="Once for each class, in order."),
    ] = None,
    channel: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Once for each of a CycleGAN's inputs, in order."),
    ] = None,
) -> None:
    """Save another tool's checkpoint as a model, with its scale and names."""
    run(
        lambda: [
            qpcells.convert(
                checkpoint, out, pixel_size_um=pixel_size, classes=classes, channels=channel
            )
        ],
        results.show_models,
    )
