"""The plan and the progress of `train`."""

from qpcells.terminal.bar import Bar
from qpcells.terminal.output import DRY_RUN, say
from qpcells.training.loop import History
from qpcells.training.planning import patients_of, total
from qpcells.workflows.train import TrainPlan, TrainProgress


class TerminalTraining(Bar, TrainProgress):
    _begun = False

    def planned(self, plan: TrainPlan) -> None:
        setup, counts = plan.setup, total(plan.images)
        outlined, lone = (
            sum(s.outlined for s in plan.images),
            sum(s.labels.total() for s in plan.images if not s.complete),
        )
        say(
            f"Found    {counts.total():,} labels in {len(plan.images):,} field(s) of "
            f"{len(patients_of(plan.images)):,} patient(s), "
            f"{setup.stain.label}; {outlined:,} have outlines, and {lone:,} lie alone and teach "
            "only their class"
        )
        say(
            "Classes  "
            + ", ".join(f"{name or 'unknown'} {count:,}" for name, count in counts.most_common())
        )
        if plan.test_images:
            say(f"Kept out {plan.test_images:,} test field(s), for `qpcells evaluate`")
        start = (
            setup.start.card.name
            if setup.start
            else "ImageNet, which is downloaded once"
            if setup.imagenet
            else "scratch"
        )
        limit = f"for at most {plan.minutes:g} minutes" if plan.minutes else "in full"
        say(
            f"Plan     {setup.recipe} at {setup.pixel_size_um} µm/px from {start}, {limit}, on "
            f"{plan.device}"
        )
        if counted := sum(surveyed.counted for surveyed in plan.images):
            say(f"         {counted:,} cells were only counted, so a model places them.")
        if setup.start and setup.recipe == "compact" and outlined + counted < counts.total():
            say(f"         Clicked nuclei borrow their outlines from {start}.")
        for split in plan.splits:
            sides = {"train": split.training, "validate": split.validation, "test": split.test}
            parts = (
                f"{len(side):,} field(s) of {len(patients_of(side))} patient(s) to {verb}"
                for verb, side in sides.items()
                if side
            )
            say(f"Split    {', '.join(parts)}" + f", {plan.how_split}" * (split is plan.splits[-1]))
        if self.dry_run:
            say(DRY_RUN)

    def advanced(self, share: float, history: History) -> None:
        if not self._begun:
            self._begun = True
            self.begin(1)
        best = f", best score {history.best['score']:.3f}" if history.best else ""
        self.update(f"step {history.step:,}{best}", completed=share)
