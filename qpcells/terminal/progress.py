"""The plan and the progress of `infer`."""

from qpcells.terminal.bar import Bar
from qpcells.terminal.output import DRY_RUN, complain, say
from qpcells.workflows.infer import InferResult, Progress


class TerminalProgress(Bar, Progress):
    def planning(self, label: str) -> None:
        self.update(f"Looking at {label}")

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
        if self.dry_run:
            say(DRY_RUN)
        self.begin(sum(plan.area_mm2 for plan in result.plans))

    def advanced(self, label: str, area_mm2: float) -> None:
        self.update(label, advance=area_mm2)
