"""Lines, tables, notes and errors. Users' text is never read as markup or control codes."""

import io
import logging
import re
import sys
from collections.abc import Callable, Sequence

import typer

from qpcells.core.errors import PartlyFailedError, QpcellsError

INTERRUPTED = 130
RELOAD = (
    "If one of these images is open in QuPath, choose File > Reload data. Saving it first would "
    "overwrite this."
)
REOPEN = "If the project is open in QuPath, reopen it now, or QuPath will overwrite this."
DRY_RUN = "This was a dry run: nothing was written."


def plain(text: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(text))


def say(line: str = "") -> None:
    print(plain(line), flush=True)


def complain(kind: str, message: str) -> None:
    print(f"{kind}: {plain(message)}", file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print aligned columns that are never cut or wrapped; numbers go to the right."""

    def cell(value: object) -> str:
        return f"{value:,}" if isinstance(value, int) else "-" if value is None else plain(value)

    lines = [[plain(name) for name in header], *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    right = [
        all(re.fullmatch(r"[\d,.%-]*", text) for text in column[1:])
        for column in zip(*lines, strict=True)
    ]
    for line in lines:
        cells = (
            text.rjust(width) if flush else text.ljust(width)
            for text, width, flush in zip(line, widths, right, strict=True)
        )
        say("  ".join(cells).rstrip())


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain("Note", record.getMessage())


def prepare() -> None:
    logging.getLogger("qpcells").handlers = [_Notes()]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # not every console can show every name
            stream.reconfigure(errors="backslashreplace")


def run[T](work: Callable[[], T], show: Callable[[T], None], errors_shown: bool = False) -> None:
    """Do a command's work and show its result, then any errors, with no traceback."""
    try:
        show(work())
        return
    except PartlyFailedError as failure:
        show(failure.result)
        errors = failure.errors
        if errors_shown:
            complain(
                "Failed", f"{len(errors)} image(s) were left as they were; see the errors above."
            )
            errors = []
    except QpcellsError as error:
        errors = [str(error)]
    except BrokenPipeError:
        raise
    except OSError as error:
        errors = [
            f"{error.filename or 'A file'}: {error.strerror or error}. Check the path, its "
            "permissions and its disk."
        ]
    except KeyboardInterrupt:
        complain("Stopped", "What was finished is kept, and nothing is half written.")
        raise typer.Exit(INTERRUPTED) from None
    for message in errors:
        complain("Error", message)
    raise typer.Exit(1)
