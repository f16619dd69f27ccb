"""The card of a model that `train` made. It names no patient and no path."""

from collections.abc import Mapping, Sequence
from typing import Any

from qpcells.core.objects import Colour
from qpcells.datasets.labelled import ORIGIN_KEY
from qpcells.models import imagenet
from qpcells.models.store import ModelCard
from qpcells.training.loop import History, Validation
from qpcells.training.planning import Split, Surveyed, patients_of, total
from qpcells.training.recipes import Prepared, Setup

_OWN_DATA = "as set by its owner"


def _credit(images: Sequence[Surveyed]) -> str:
    origins = sorted({origin for s in images if (origin := s.image.metadata.get(ORIGIN_KEY))})
    return "given to qpcells train" + "".join(f"; model-labelled, by {o}" for o in origins)


def make_card(
    name: str,
    setup: Setup,
    split: Split,
    prepared: Prepared,
    history: History,
    colours: Mapping[str, Colour],
    test: dict[str, float] | None,
) -> ModelCard:
    assert history.best
    start, images = setup.start and setup.start.card, [*split.training, *split.validation]
    data = [
        {
            "dataset": source,
            "credit": _credit([s for s in images if s.source == source]),
            "licence": _OWN_DATA,
            "training_nuclei": total([s for s in split.training if s.source == source]).total(),
            "validation_nuclei": total([s for s in split.validation if s.source == source]).total(),
        }
        for source in dict.fromkeys(surveyed.source for surveyed in images)
    ]
    if start:
        data += start.inherited_data()
    elif setup.imagenet:
        data.append(
            {
                "dataset": f"ImageNet-1k, through {imagenet.NAME}",
                "credit": "Deng et al. 2009; Wightman et al. 2021",
                "licence": "weights Apache-2.0",
            }
        )
    data += [row for helper in prepared.helpers for row in helper.card.inherited_data()]
    licences = [model.card.licence for model in (setup.start, *prepared.helpers) if model]
    training: dict[str, Any] = {
        "started_from": start.name if start else "ImageNet" if setup.imagenet else "scratch",
        "patients": {
            "training": len(patients_of(split.training)),
            "validation": len(patients_of(split.validation)),
        },
        "labels": dict(total(split.training)),
        "counted_cells": sum(surveyed.counted for surveyed in split.training),
        **prepared.settings,
        "steps": history.step,
        "best_step": history.best_step,
        "seconds": round(history.seconds, 1),
        "share_waiting_for_data": round(history.waiting_seconds / history.seconds, 3),
        "score": history.best["score"],
        "losses": history.losses,
        "scores": history.scores,
    }
    figures = dict(history.best["figures"])
    if prepared.start and start:
        training["start_score"] = prepared.start.score
        figures[f"{start.name} on the same"] = next(iter(prepared.start.figures.values()))
        if history.best["score"] < prepared.start.score:
            training["warning"] = (
                f"It is worse on validation than {start.name}, from which it started: "
                f"{history.best['score']:.3f} against {prepared.start.score:.3f}. "
                "Keep using that, or add labels and train for longer."
            )
    if test:
        figures["this fold's test patients"] = test
    organs = sorted(
        {organ for surveyed in images if (organ := surveyed.image.metadata.get("organ"))}
    )
    tissue = ", ".join(organs) or setup.stain.label
    return ModelCard(
        name=name,
        recipe=setup.recipe,
        stain=str(setup.stain),
        pixel_size_um=setup.pixel_size_um,
        classes={label: list(colour) for label, colour in colours.items()},
        network=prepared.network,
        tissue=f"{tissue} in {len(patients_of(split.training))} patient(s)",
        licence=licences[0] if licences else "that of its training data",
        thresholds=history.best["thresholds"],
        training_data=data,
        training=training,
        validation=figures,
        finds=setup.finds,
        ppv=Validation(**history.best).ppv(setup.classes),
    )
