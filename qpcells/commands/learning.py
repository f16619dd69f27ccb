"""Commands that learn from a pathologist, and that put what was learned to use."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import qpcells
from qpcells.commands.options import (
    Backend,
    Channels,
    Device,
    DryRun,
    Fold,
    Images,
    LeaveOut,
    MinPpv,
    MissingPixelSize,
    Nuclear,
    ProjectArgument,
    Regions,
    Slides,
    Stratify,
    Subtract,
    SubtractFactor,
    Translate,
    Type,
)
from qpcells.terminal import learning
from qpcells.terminal.output import run

if TYPE_CHECKING:
    from qpcells.workflows.train import TrainResult

app = typer.Typer()

ClassMap = Annotated[
    Path | None, typer.Option(metavar="TABLE", help="Rows of label, class: what each label means.")
]
Balanced = Annotated[
    bool, typer.Option("--balanced", help="A ResNet takes all classes as equally common.")
]
DatasetPixelSize = Annotated[
    float | None,
    typer.Option(metavar="UM", help="Overrides a dataset's; fills in for a project's."),
]


@app.command()
def review(
    project: ProjectArgument,
    uncertain: Annotated[int, typer.Option(metavar="N", help="Fields to learn from.")] = 6,
    random: Annotated[int, typer.Option(metavar="N", help="Fields to measure the error with.")] = 6,
    size: Annotated[float, typer.Option(metavar="UM", help="A field's side.")] = 100,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the random fields.")] = 0,
    image: Images = None,
    pixel_size: MissingPixelSize = None,
    dry_run: DryRun = False,
    backend: Backend = "auto",
) -> None:
    """Add small fields for a pathologist to correct."""
    run(
        lambda: qpcells.review(
            project,
            uncertain=uncertain,
            random=random,
            size_um=size,
            seed=seed,
            images=image,
            pixel_size_um=pixel_size,
            dry_run=dry_run,
            backend=backend,
        ),
        lambda result: learning.show_review(result, dry_run),
    )


@app.command()
def export(
    project: ProjectArgument,
    dataset: Annotated[Path, typer.Argument(metavar="DATASET", help="A new folder.")],
    image: Images = None,
    with_predictions: Annotated[
        bool, typer.Option("--with-predictions", help="Take unreviewed detections as labels too.")
    ] = False,
    nuclear: Nuclear = None,
    slides: Slides = None,
    pixel_size: MissingPixelSize = None,
) -> None:
    """Write the labelled regions as a training set."""
    run(
        lambda: qpcells.export(
            project,
            dataset,
            images=image,
            with_predictions=with_predictions,
            nuclear=nuclear,
            slides=slides,
            pixel_size_um=pixel_size,
        ),
        learning.show_export,
    )


@app.command()
def train(
    sources: Annotated[
        list[Path], typer.Argument(metavar="SOURCE...", help="Projects or datasets.")
    ],
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The model file to write.")],
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="compact (the default), resnet18, resnet18-batchnorm, unet, fcn, yollo, lsm, "
            "hovernet, hovernet-fast, hovernet-narrow or cyclegan.",
        ),
    ] = None,
    settings: Annotated[
        str | None,
        typer.Option(
            metavar="fast|paper", help="For unet, fcn, yollo, lsm and cyclegan; by default fast."
        ),
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="MODEL|scratch", help="By default the shipped model, or ImageNet."
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(metavar="M", help="The longest that it may take, all folds together."),
    ] = None,
    folds: Annotated[
        int | None, typer.Option(metavar="N", help="Cross-validate by patient.")
    ] = None,
    fold: Fold = None,
    stratify: Stratify = None,
    folds_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Reuse these folds, or save them here.")
    ] = None,
    class_map: ClassMap = None,
    leave_out: LeaveOut = None,
    like: Annotated[
        list[Path] | None,
        typer.Option(metavar="SOURCE", help="CycleGAN: the H&E whose look it learns."),
    ] = None,
    per: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="CycleGAN: one model for each value, as of site."),
    ] = None,
    channel: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="CycleGAN: only this channel; may be repeated."),
    ] = None,
    type: Type = None,
    pixel_size: DatasetPixelSize = None,
    slides: Slides = None,
    device: Device = "auto",
    dry_run: DryRun = False,
) -> None:
    """Train a model. Run it again to resume."""
    from qpcells.terminal.training import TerminalTraining

    def work() -> TrainResult:
        with TerminalTraining(dry_run) as progress:
            return qpcells.train(
                sources,
                out,
                recipe=recipe,
                settings=settings,
                start=start,
                minutes=minutes,
                folds=folds,
                fold=fold,
                leave_out=leave_out,
                like=like,
                per=per,
                channels=channel,
                stratify=stratify,
                folds_file=folds_file,
                class_map=class_map,
                type=type,
                pixel_size_um=pixel_size,
                slides=slides,
                device=device,
                dry_run=dry_run,
                progress=progress,
            )

    run(work, learning.show_train)


def _class_count(text: str) -> tuple[str, int]:
    name, _, count = text.rpartition("=")
    if not count.strip().isdecimal():
        raise typer.BadParameter(f"'{text}' is not CLASS=COUNT", param_hint="--really")
    return name.strip(), int(count)


@app.command()
def evaluate(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="A project or a dataset.")],
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|FILE",
            help="May be repeated. With none, a project's detections are scored.",
        ),
    ] = None,
    classifier: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Names the cells that each --model finds."),
    ] = None,
    translate: Translate = None,
    patient: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this patient, from any split.")
    ] = None,
    leave_out: LeaveOut = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the page and the JSON go.")
    ] = Path("evaluation"),
    split: Annotated[
        str | None,
        typer.Option(metavar="test|validation|train", help="By default the first that there is."),
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Give scores by this metadata.")
    ] = None,
    class_map: ClassMap = None,
    radius: Annotated[
        float | None,
        typer.Option(metavar="UM", help="Between a pair's centres: 3, or 4 for lymphocyte models."),
    ] = None,
    at_labels: Annotated[
        bool, typer.Option("--at-labels", help="Only classify the labelled nuclei.")
    ] = False,
    balanced: Balanced = False,
    really: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CLASS=COUNT", help="So many of the parent's labels are of this class."
        ),
    ] = None,
    pixel_size: DatasetPixelSize = None,
    slides: Slides = None,
    device: Device = "auto",
) -> None:
    """Score a model, or a project's detections, against labels."""
    counts = dict(map(_class_count, really or []))
    run(
        lambda: qpcells.evaluate(
            source,
            model=model,
            classifier=classifier,
            translate=translate,
            patients=patient,
            leave_out=leave_out,
            out=out,
            split=split,
            by=by,
            class_map=class_map,
            radius_um=radius,
            at_labels=at_labels,
            balanced=balanced,
            really=counts,
            pixel_size_um=pixel_size,
            slides=slides,
            device=device,
        ),
        learning.show_evaluate,
    )


@app.command()
def classify(
    project: ProjectArgument,
    model: Annotated[str, typer.Option(metavar="NAME|FILE", help="Any recipe's model.")],
    image: Images = None,
    region: Regions = None,
    balanced: Balanced = False,
    min_ppv: MinPpv = 0.3,
    slides: Slides = None,
    pixel_size: MissingPixelSize = None,
    device: Device = "auto",
    backend: Backend = "auto",
) -> None:
    """Classify existing detections, whoever made them."""
    run(
        lambda: qpcells.classify(
            project,
            model=model,
            images=image,
            regions=region,
            balanced=balanced,
            min_ppv=min_ppv,
            slides=slides,
            pixel_size_um=pixel_size,
            device=device,
            backend=backend,
        ),
        learning.show_update,
    )


@app.command()
def measure(
    project: ProjectArgument,
    channel: Channels = None,
    subtract: Subtract = None,
    subtract_factor: SubtractFactor = 1,
    field_area: Annotated[
        float | None,
        typer.Option(metavar="MM2", help="Of a high-power field and a hotspot; at first 0.24."),
    ] = None,
    margin: Annotated[
        float | None,
        typer.Option(metavar="UM", help="To each side of a tumour's front; at first 500."),
    ] = None,
    hotspots: Annotated[
        int | None, typer.Option(metavar="N", help="For each image; at first 3.")
    ] = None,
    hotspot_class: Annotated[
        str | None,
        typer.Option(metavar="CLASS", help="At first lymphocytes, or else positive cells."),
    ] = None,
    image: Images = None,
    slides: Slides = None,
    pixel_size: MissingPixelSize = None,
    backend: Backend = "auto",
) -> None:
    """Measure existing detections, whoever made them, and refresh the scores."""
    run(
        lambda: qpcells.measure(
            project,
            channels=channel,
            subtract=subtract,
            subtract_factor=subtract_factor,
            field_mm2=field_area,
            margin_um=margin,
            hotspots=hotspots,
            hotspot_class=hotspot_class,
            images=image,
            slides=slides,
            pixel_size_um=pixel_size,
            backend=backend,
        ),
        learning.show_update,
    )
