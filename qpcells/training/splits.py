"""Divide patients between training, validation and cross-validation folds."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, write_whole
from qpcells.projects.arrays import require_known_version
from qpcells.projects.qpproj import json_bytes, read_json

FORMAT_VERSION = 1
VALIDATION_SHARE = 0.2
_SHUFFLES = 2000


def first_patients(nuclei: Mapping[str, int], share: float) -> set[str]:
    """Choose whole patients, in a fixed arbitrary order, until they hold `share` of the nuclei."""
    chosen: set[str] = set()
    for patient in sorted(nuclei, key=lambda name: zlib.crc32(name.encode())):
        if sum(nuclei[name] for name in chosen) >= share * sum(nuclei.values()):
            break
        chosen.add(patient)
    return chosen


def validation_patients(labels: Mapping[str, Counter[str]]) -> set[str]:
    """Choose a fifth of the patients so that about a fifth of each class goes with them."""
    patients, names = (
        sorted(labels),
        sorted({name for counts in labels.values() for name in counts}),
    )
    table = np.array([[labels[patient][name] for name in names] for patient in patients], float)
    count, rng = max(round(VALIDATION_SHARE * len(patients)), 1), np.random.default_rng(0)

    def fault(rows: np.ndarray) -> float:
        shares = table[rows].sum(axis=0) / table.sum(axis=0)
        return float(
            np.abs(shares - VALIDATION_SHARE).sum()
            + 0.5 * np.sum(shares == 0)
            + 2 * np.sum(shares == 1)
        )

    return {
        patients[row]
        for row in min((rng.permutation(len(patients))[:count] for _ in range(200)), key=fault)
    }


def deal_folds(
    strata: Mapping[str, set[tuple[str, str]]], folds: int, strict: bool
) -> list[list[str]]:
    """Deal patients into groups of which each has every (key, value) that any patient has.

    Unless `strict`, a value that too few patients have is only spread as far as it goes.
    """
    if len(strata) < folds:
        raise QpcellsError(
            f"{folds} folds need {folds} patients, but there are {len(strata)}. Ask for fewer, "
            "or set each image's patient with `qpcells metadata`."
        )
    sizes = Counter(stratum for own in strata.values() for stratum in own)
    required = {stratum for stratum, size in sizes.items() if strict or size >= folds}
    rng, missing = np.random.default_rng(0), required
    for attempt in range(_SHUFFLES if all(sizes[stratum] >= folds for stratum in required) else 0):
        # Patients who are alike go next to each other, so that dealing spreads them.
        shuffled = [str(patient) for patient in rng.permutation(sorted(strata))]
        kinds = sorted({tuple(sorted(own)) for own in strata.values()})
        place = dict(zip(kinds, rng.permutation(len(kinds)).tolist(), strict=True))
        shuffled.sort(key=lambda patient: place[tuple(sorted(strata[patient]))])
        groups = [sorted(shuffled[first::folds]) for first in range(folds)]
        missing = {s for group in groups for s in required.difference(*(strata[p] for p in group))}
        if not missing or (attempt == _SHUFFLES - 1 and not strict):
            return groups
    key, value = min(sorted(missing), key=lambda stratum: sizes[stratum])
    raise QpcellsError(
        f"No {folds} folds can each hold a patient with {key} '{value}', of whom there are "
        f"{sizes[key, value]}. Ask for fewer folds, or stratify by another key."
    )


def saved_folds(path: Path, patients: Sequence[str], folds: int) -> list[list[str]] | None:
    """Return the groups in a folds file, or None if there is no file."""
    if not exists(path):
        return None
    document = read_json(path)
    try:
        require_known_version(document["format_version"], path)
        groups = [
            [str(patient) for patient in group if patient in patients]
            for group in document["groups"]
        ]
    except (KeyError, TypeError) as error:
        raise QpcellsError(
            f"{path} is not a folds file. Delete it, or name another with --folds-file."
        ) from error
    listed = Counter(patient for group in groups for patient in group)
    if wrong := [patient for patient in patients if listed[patient] != 1]:
        raise QpcellsError(
            f"{path} must list the patient '{wrong[0]}' once. Edit it, or delete it to deal the "
            "folds anew."
        )
    if len(groups) != folds or not all(groups):
        raise QpcellsError(
            f"{path} does not divide these patients into {folds} folds. Edit it, or delete it to "
            "deal them anew."
        )
    return groups


def save_folds(path: Path, groups: list[list[str]]) -> None:
    write_whole(path, json_bytes({"format_version": FORMAT_VERSION, "groups": groups}))
