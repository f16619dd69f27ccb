"""Commands that turn cells into answers: the report and the reader study."""

from pathlib import Path
from typing import Annotated

import typer

import qpcells
from qpcells.commands.options import Images, MissingPixelSize, ProjectArgument, Slides
from qpcells.terminal import answers
from qpcells.terminal.output import run

app = typer.Typer()
study = typer.Typer(
    help="Have readers estimate counts, blinded, and compare them.", no_args_is_help=True
)
app.add_typer(study, name="study")

StudyArgument = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's folder.")]


@app.command()
def report(
    project: ProjectArgument,
    out: Annotated[
        Path, typer.Option(metavar="FILE.html", help="A CSV of the same name goes beside it.")
    ] = Path("report.html"),
    image: Images = None,
    slides: Slides = None,
    pixel_size: MissingPixelSize = None,
) -> None:
    """Write one page of scores, maps and checks, and a table."""
    run(
        lambda: qpcells.report(project, out, images=image, slides=slides, pixel_size_um=pixel_size),
        answers.show_report,
    )


@study.command("new")
def study_new(
    project: ProjectArgument,
    folder: StudyArgument,
    reader: Annotated[list[str], typer.Option(metavar="NAME...", help="The readers' names.")],
    more_readers: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    regions: Annotated[int, typer.Option(metavar="N", help="The most regions to draw.")] = 50,
    count_class: Annotated[
        str | None,
        typer.Option("--class", metavar="CLASS", help="What is counted; by default lymphocytes."),
    ] = None,
    size: Annotated[
        float | None,
        typer.Option(metavar="UM", help="Draw squares of this side, even if regions are labelled."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the draw.")] = 0,
    image: Images = None,
    slides: Slides = None,
    pixel_size: MissingPixelSize = None,
) -> None:
    """Draw regions from a project."""
    run(
        lambda: qpcells.study_new(
            project,
            folder,
            [*reader, *(more_readers or ())],
            regions=regions,
            count_class=count_class,
            size_um=size,
            seed=seed,
            images=image,
            slides=slides,
            pixel_size_um=pixel_size,
        ),
        answers.show_new_study,
    )


@study.command("serve")
def study_serve(
    folder: StudyArgument,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="By default only this computer can reach it.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="The port to listen on.")] = 8642,
) -> None:
    """Serve the readers' page, and print each reader's link."""
    run(
        lambda: qpcells.study_serve(folder, host=host, port=port, announce=answers.show_links),
        lambda _: None,
    )


@study.command("report")
def study_report(folder: StudyArgument) -> None:
    """Compare the readers, the reference and the model."""
    run(lambda: qpcells.study_report(folder), answers.show_study_report)
