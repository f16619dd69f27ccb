"""The plan and the progress of `infer`."""

import time
from datetime import timedelta
from typing import Self

from rich import progress as bars
from rich.console import Console

from qpcells.terminal.output import complain, plain, say
from qpcells.workflows.infer import InferResult, Progress

_LINE_EVERY_S = 10


class TerminalProgress(Progress):
    """A bar on a terminal; in a log or in QuPath's console, a line now and then."""

    def __init__(self, dry_run: bool = False) -> None:
        self._dry_run, console = dry_run, Console()
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(),
            bars.TextColumn("left"),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("Starting", total=None)
        self._said_at = 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def planning(self, label: str) -> None:
        self._bar.update(self._task, description=f"Looking at {plain(label)}")

    def failed(self, message: str) -> None:
        complain("Error", message)

    def planned(self, result: InferResult) -> None:
        if not result.plans:
            return
        for plan in result.plans:
            kind = (
                f"{plan.image_type.label} (from {plan.type_source})"
                if plan.image_type
                else "unknown stain"
            )
            where = "tissue that was found" if plan.tissue else f"{plan.regions:,} region(s)"
            say(
                f"Image    {plan.label}: {kind}, "
                f"{plan.pixel_size.mean_um:.4g} µm/px (from {plan.pixel_size_source}), "
                f"{plan.area_mm2:.3g} mm² in {where}, with {plan.model.card.name}"
            )
        for card in {plan.model.path: plan.model.card for plan in result.plans}.values():
            say(f"Model    {card.name} learned from {card.tissue}. Licence: {card.licence}.")
        say(f"Device   {result.device}")
        say(f"Backend  {result.backend}")
        if self._dry_run:
            say("This was a dry run: nothing was written.")
        self._bar.reset(self._task, total=sum(plan.area_mm2 for plan in result.plans))
        self._said_at = time.monotonic()

    def advanced(self, label: str, area_mm2: float) -> None:
        self._bar.update(self._task, description=plain(label), advance=area_mm2)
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
