"""The command line. The commands themselves are in `qpcells.commands`."""

import gc
import os
from typing import Annotated

import typer

import qpcells
from qpcells.commands import answers, learning, markers, projects, teaching
from qpcells.terminal.output import prepare

app = typer.Typer(
    help="Find and classify every cell in the slides of a QuPath project.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.add_typer(projects.app)
app.add_typer(learning.app)
app.add_typer(markers.app)
app.add_typer(teaching.app)
app.add_typer(answers.app)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"qpcells {qpcells.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    prepare()


def main() -> None:
    # Searching PyTorch's many objects for garbage, on import and on exit, costs over a second.
    gc.set_threshold(100_000)
    # Three libraries bring an OpenBLAS each, whose threads would spin on every core as they start.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    try:
        app(prog_name="qpcells")
    finally:
        gc.freeze()
