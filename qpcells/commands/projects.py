"""Commands that make, analyse and exchange projects."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import qpcells
from qpcells.commands.options import (
    Backend,
    Channels,
    Device,
    DryRun,
    Images,
    Json,
    MinPpv,
    MissingPixelSize,
    Nuclear,
    ProjectArgument,
    Regions,
    Slides,
    Subtract,
    SubtractFactor,
    Translate,
    Type,
)
from qpcells.terminal import results
from qpcells.terminal.output import run

if TYPE_CHECKING:
    from qpcells.workflows.demo import DemoResult
    from qpcells.workflows.infer import InferResult

app = typer.Typer()


@app.command()
def new(
    project: ProjectArgument,
    slides: Annotated[
        list[Path],
        typer.Argument(metavar="SLIDE...", help="Slides, or PNG, JPEG or TIFF pictures."),
    ],
    type: Type = None,
    pixel_size: Annotated[
        float | None, typer.Option(metavar="UM", help="Overrides the slides' own.")
    ] = None,
) -> None:
    """Create a project, or add slides to one."""
    run(lambda: qpcells.new(project, slides, type=type, pixel_size_um=pixel_size), results.show_new)


@app.command()
def info(project: ProjectArgument, json: Json = False) -> None:
    """List a project's images and count their objects."""
    run(lambda: qpcells.info(project), results.show_info_json if json else results.show_info)


@app.command()
def infer(
    project: ProjectArgument,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="By default, chosen by image type and marker."),
    ] = None,
    type: Type = None,
    marker: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="IHC: by default from the metadata or the image's name."),
    ] = None,
    compartment: Annotated[
        str | None,
        typer.Option(
            metavar="PART",
            help="IHC: call Positive by DAB in the nucleus, cytoplasm, membrane or cell.",
        ),
    ] = None,
    dab_threshold: Annotated[
        list[float] | None,
        typer.Option(
            metavar="OD", help="IHC: by default 0.2 above glass. Give three for 1+, 2+ and 3+."
        ),
    ] = None,
    h_score: Annotated[
        bool,
        typer.Option(
            "--h-score", help="IHC: call 1+, 2+ and 3+, by default from 0.2, 0.4 and 0.6."
        ),
    ] = False,
    nuclear: Nuclear = None,
    channel: Channels = None,
    subtract: Subtract = None,
    subtract_factor: SubtractFactor = 1,
    expansion: Annotated[
        float | None,
        typer.Option(metavar="UM", help="Grow nuclei into cells. Fluorescence gets 2 by default."),
    ] = None,
    translate: Translate = None,
    min_ppv: MinPpv = 0.3,
    image: Images = None,
    image_id: Annotated[
        list[int] | None, typer.Option(metavar="ID", help="Only the image with this ID.")
    ] = None,
    region: Regions = None,
    annotation: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only the annotation with this ID.")
    ] = None,
    whole_image: Annotated[
        bool, typer.Option("--whole-image", help="All tissue, even if regions are drawn.")
    ] = False,
    slides: Slides = None,
    pixel_size: MissingPixelSize = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Replace corrected cells too, outside reviewed regions.")
    ] = False,
    dry_run: DryRun = False,
    device: Device = "auto",
    precision: Annotated[
        str, typer.Option(metavar="auto|fp32|bf16|fp16", help="The network's numbers.")
    ] = "auto",
    backend: Backend = "auto",
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Threads; by default one a core.")
    ] = None,
    tile_size: Annotated[
        int | None, typer.Option(metavar="PX", help="Smaller tiles need less memory.")
    ] = None,
    cluster: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS|slurm", help="Let a Dask cluster's workers find the cells."),
    ] = None,
    jobs: Annotated[
        int, typer.Option(metavar="N", help="With --cluster slurm: the workers to ask for.")
    ] = 1,
) -> None:
    """Find, classify and measure the cells in a project."""
    from qpcells.terminal.progress import TerminalProgress

    def work() -> InferResult:
        with TerminalProgress(dry_run) as progress:
            return qpcells.infer(
                project,
                model=model,
                type=type,
                marker=marker,
                compartment=compartment,
                dab_thresholds=dab_threshold,
                h_score=h_score,
                nuclear=nuclear,
                channels=channel,
                subtract=subtract,
                subtract_factor=subtract_factor,
                expansion_um=expansion,
                translate=translate,
                min_ppv=min_ppv,
                images=image,
                image_ids=image_id,
                regions=region,
                annotation_ids=annotation,
                whole_image=whole_image,
                slides=slides,
                pixel_size_um=pixel_size,
                fresh=fresh,
                dry_run=dry_run,
                device=device,
                precision=precision,
                backend=backend,
                workers=workers,
                tile_px=tile_size,
                cluster=cluster,
                jobs=jobs,
                progress=progress,
            )

    run(work, results.show_infer, errors_shown=True)


@app.command()
def cells(
    project: ProjectArgument,
    out: Annotated[
        Path,
        typer.Argument(
            metavar="OUT", help="A .csv or .parquet table, or a folder for one file an image."
        ),
    ],
    format: Annotated[
        str | None,
        typer.Option(metavar="geojson|asap|asap-dots|points", help="Of the files in a folder."),
    ] = None,
    image: Images = None,
    slides: Slides = None,
    columns: Annotated[
        str, typer.Option(help="Of point CSVs: x, y, class and score, in any order.")
    ] = "x,y",
    header: Annotated[bool, typer.Option("--header", help="Give point CSVs a header row.")] = False,
) -> None:
    """Write the cells to a table, GeoJSON, ASAP XML or point CSVs."""
    run(
        lambda: qpcells.cells(
            project, out, format=format, images=image, slides=slides, columns=columns, header=header
        ),
        results.show_cells,
    )


@app.command("import")
def import_objects(
    project: ProjectArgument,
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="GeoJSON, ASAP or Aperio XML, HoVer-Net JSON, label images or point CSVs.",
        ),
    ],
    image: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="By default, the image that a file is named after."),
    ] = None,
    as_kind: Annotated[
        str | None,
        typer.Option("--as", metavar="annotations|detections", help="Make every object this."),
    ] = None,
    scale: Annotated[
        float | None,
        typer.Option(metavar="FACTOR", help="Image pixels for each pixel of the files."),
    ] = None,
    type_info: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="HoVer-Net's type_info.json, for class names."),
    ] = None,
    slides: Slides = None,
    dry_run: DryRun = False,
    backend: Backend = "auto",
) -> None:
    """Add other tools' annotations or detections."""
    run(
        lambda: qpcells.import_objects(
            project,
            files,
            image=image,
            as_kind=as_kind,
            scale=scale,
            type_info=type_info,
            slides=slides,
            dry_run=dry_run,
            backend=backend,
        ),
        lambda result: results.show_import(result, dry_run),
    )


@app.command()
def metadata(
    project: ProjectArgument,
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="A CSV or Excel sheet with an 'image' column.")
    ],
    dry_run: DryRun = False,
) -> None:
    """Set patient, site, marker and the like from a sample sheet."""
    run(
        lambda: qpcells.metadata(project, table, dry_run=dry_run),
        lambda result: results.show_metadata(result, dry_run),
    )


@app.command()
def undo(project: ProjectArgument, backend: Backend = "auto") -> None:
    """Take back our last change, keeping what you did since."""
    run(lambda: qpcells.undo(project, backend=backend), results.show_undo)


@app.command()
def scripts(project: ProjectArgument) -> None:
    """Put qpcells into QuPath's Automate > Project scripts menu."""
    run(lambda: qpcells.scripts(project), results.show_scripts)


@app.command()
def models(
    model: Annotated[
        str | None, typer.Argument(metavar="[NAME|FILE]", help="By default, every shipped model.")
    ] = None,
    json: Json = False,
) -> None:
    """Show model cards."""
    run(
        lambda: qpcells.list_models(model),
        results.show_models_json if json else results.show_models,
    )


@app.command()
def doctor(
    project: Annotated[
        Path | None, typer.Argument(metavar="[PROJECT]", help="Also check this project's images.")
    ] = None,
    slides: Slides = None,
) -> None:
    """Check the installation, and say how to fix each problem."""
    run(lambda: qpcells.doctor(project, slides=slides), results.show_findings)


@app.command()
def demo(
    folder: Annotated[
        Path, typer.Argument(metavar="[FOLDER]", help="Where the project goes.")
    ] = Path("qpcells-demo"),
) -> None:
    """Run the main job on sample images, with no download."""
    from qpcells.terminal.progress import TerminalProgress

    def work() -> DemoResult:
        with TerminalProgress() as progress:
            return qpcells.demo(folder, progress=progress)

    run(work, results.show_demo)
