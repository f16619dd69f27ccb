"""The plan and the progress of `infer`."""

from collections.abc import Iterator

from qpcells.inference.planning import ImagePlan
from qpcells.inference.signals import Channels
from qpcells.terminal.bar import Bar
from qpcells.terminal.output import DRY_RUN, complain, say
from qpcells.workflows.infer import InferResult, Progress


def _details(plan: ImagePlan) -> Iterator[str]:
    if plan.marker:
        yield f"Marker {plan.marker.name} (from {plan.marker.source})"
    if plan.call:
        levels = ", ".join(f"{level:g}" for level in plan.call.thresholds)
        yield f"Called by mean DAB in the {plan.call.compartment.lower()}, from {levels}"
    if isinstance(channels := plan.signals, Channels) and plan.brightness:
        names = " + ".join(channels.names[at] for at in channels.nuclear)
        yield "Nuclei from {}, scaled from {:.4g} to {:.4g}".format(names, *plan.brightness)
        less = (
            ""
            if channels.background is None
            else f", less {channels.background_factor:g} x {channels.names[channels.background]}"
        )
        yield f"Measuring {len(channels.measured)} of {len(channels.names)} channel(s){less}"
        yield from (f"'{wanted}' is the channel {name}" for wanted, name in channels.matches)
    if plan.translation:
        own = plan.translation.model_for(plan.image.metadata)
        yield f"The network sees it through {own.card.name if own else 'Macenko normalisation'}"
    if plan.expansion_um is not None:
        yield f"Cells reach {plan.expansion_um:g} µm beyond their nuclei"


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
            for line in _details(plan):
                say(f"         {line}")
        for card in {plan.model.path: plan.model.card for plan in result.plans}.values():
            say(f"Model    {card.name} learned from {card.tissue}. Licence: {card.licence}.")
        say(f"Device   {result.device}")
        say(f"Backend  {result.backend}")
        if self.dry_run:
            say(DRY_RUN)
        self.begin(sum(plan.area_mm2 for plan in result.plans))

    def advanced(self, label: str, area_mm2: float) -> None:
        self.update(label, advance=area_mm2)
