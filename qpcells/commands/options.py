"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ProjectArgument = Annotated[
    Path, typer.Argument(metavar="PROJECT", help="A .qpproj file or its folder.")
]
Images = Annotated[
    list[str] | None,
    typer.Option("--image", metavar="NAME", help="Only this image; may be repeated."),
]
Slides = Annotated[
    list[Path] | None,
    typer.Option("--slides", metavar="DIR", help="Look here for slides that have moved."),
]
Type = Annotated[
    str | None, typer.Option("--type", metavar="he|ihc|fluorescence", help="The kind of image.")
]
Backend = Annotated[
    str,
    typer.Option(metavar="auto|paquo|builtin", help="What writes: your QuPath, or pure Python."),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Say what would be done, and write nothing.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Regions = Annotated[
    list[str] | None, typer.Option(metavar="CLASS", help="Only annotations of this class.")
]
MissingPixelSize = Annotated[
    float | None, typer.Option(metavar="UM", help="For images that have none.")
]
Device = Annotated[
    str, typer.Option(metavar="auto|cpu|cuda[:N]|mps", help="Where the network runs.")
]
Nuclear = Annotated[
    str | None,
    typer.Option(
        metavar="CHANNEL", help="Fluorescence: the nuclear channel, or a sum as in DAPI+Muc2."
    ),
]
Channels = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Fluorescence: measure only this channel; may be repeated."),
]
Subtract = Annotated[
    str | None,
    typer.Option(metavar="CHANNEL", help="Fluorescence: subtract this autofluorescence channel."),
]
SubtractFactor = Annotated[float, typer.Option(metavar="K", help="Subtract it K times.")]
Rules = Annotated[
    str, typer.Option(metavar="immune|intestine|FILE", help="What turns markers into classes.")
]
Thresholds = Annotated[
    Path | None,
    typer.Option(
        metavar="TABLE", help="Rows of image, marker, threshold. With none, they are proposed."
    ),
]
Stratify = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY", help="Each fold must hold every value of this metadata."),
]
Fold = Annotated[int | None, typer.Option(metavar="K", help="Only this one of the folds.")]
Translate = Annotated[
    str | None, typer.Option(metavar="MODEL|macenko", help="Show the network H&E in another look.")
]
MinPpv = Annotated[
    float, typer.Option(metavar="P", help="Report a class of lower validated PPV as its parent.")
]
LeaveOut = Annotated[
    list[str] | None, typer.Option(metavar="CLASS", help="Take these labels as background.")
]
