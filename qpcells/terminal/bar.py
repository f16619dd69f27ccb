"""A progress bar on a terminal; in a log or in QuPath's console, a line now and then."""

import time
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console

from qpcells.terminal.output import plain, say

_LINE_EVERY_S = 10


class Bar:
    def __init__(self, dry_run: bool = False) -> None:
        self.dry_run, console = dry_run, Console()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("Starting", total=None)
        self._said_at = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def begin(self, total: float) -> None:
        self._bar.reset(self._task, total=total)
        self._said_at = time.monotonic()

    def update(
        self, label: str, advance: float | None = None, completed: float | None = None
    ) -> None:
        self._bar.update(self._task, description=plain(label), advance=advance, completed=completed)
        task = self._bar.tasks[0]
        if (
            self._bar.disable
            and task.time_remaining
            and time.monotonic() - self._said_at > _LINE_EVERY_S
        ):
            say(
                f"{task.percentage:.0f}% done, {timedelta(seconds=task.time_remaining)} left, at "
                f"{label}"
            )
            self._said_at = time.monotonic()
