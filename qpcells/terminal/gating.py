"""The result of `gate`, for people."""

from collections import Counter

from qpcells.terminal.output import DRY_RUN, RELOAD, say, table
from qpcells.workflows.gate import GateResult


def show_gate(result: GateResult, dry_run: bool) -> None:
    if not result.images:
        return
    rules = {rule.number: rule for image in result.images for rule in image.rules.all}
    say(
        f"Rules    {result.images[0].rules.title}. {result.images[0].rules.caveat}".replace(
            ".. ", ". "
        )
    )
    for image in result.images:
        say()
        say(f"Image    {image.name}")
        rows = [
            [
                gate.marker,
                gate.channel,
                gate.compartment,
                f"{gate.threshold:g}",
                f"{gate.positive_share:.1%}",
                gate.source
                if gate.confirmed
                else "unconfirmed" + "; no clear positives" * gate.doubtful,
            ]
            for gate in image.gates
        ]
        table(["Marker", "Channel", "Mean of", "Threshold", "Positive", "Set by"], rows)
        if excluded := [rule for rule in image.rules.exclusions if rule.number in image.decided]:
            say("Excluded " + "; ".join(f"{r.name} {image.decided[r.number]:,}" for r in excluded))
    decided = sum((Counter(image.decided) for image in result.images), Counter[int]())
    unconfirmed = sum(len(image.unconfirmed) for image in result.images)
    order = sorted(rules, key=lambda number: (number > 0, abs(number)))
    outcomes = {n: "Excluded: " * (n < 0) + rules[n].name for n in order}
    outcomes |= {0: "No rule holds"} if decided[0] else {}
    say()
    table(
        ["Rule", "Outcome" + ", by unconfirmed thresholds" * bool(unconfirmed), "Cells", "Share"],
        [
            [n, name, decided[n], f"{decided[n] / decided.total():.1%}"]
            for n, name in outcomes.items()
        ],
    )
    say()
    if dry_run:
        say(DRY_RUN)
        return
    if kept := sum(image.kept for image in result.images):
        say(f"Left {kept:,} of these cells as a person corrected or reviewed them.")
    pages = result.images[0].page if len(result.images) == 1 else result.images[0].page.parent
    say(f"Histograms and sample cells: {pages}")
    if unconfirmed:
        say(
            f"{unconfirmed:,} threshold(s) are unconfirmed proposals. In {result.table}, change "
            "each or clear its status, then gate again."
        )
    say(RELOAD)
