"""A project's score settings, and refreshing its scores as part of another change."""

from dataclasses import asdict, replace
from functools import cache
from typing import Any

from shapely.geometry.base import BaseGeometry

from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, write_whole
from qpcells.core.images import Description, ImageEntry, ImageType
from qpcells.inference.scoring import ScoreSettings, write_scores
from qpcells.markers.names import nuclear_channels
from qpcells.projects.arrays import require_known_version
from qpcells.projects.edit import Edit
from qpcells.projects.project import Project
from qpcells.projects.qpproj import json_bytes, read_json
from qpcells.projects.record import current_record
from qpcells.slides.fluorescence import NuclearSignal
from qpcells.slides.overview import Looks
from qpcells.slides.slide import Slide
from qpcells.slides.tissue import find_tissue

FORMAT_VERSION = 1


def score_settings(project: Project, **changes: Any) -> ScoreSettings:
    """Return the project's settings. Changes that are not None are kept for later commands."""
    path, settings = project.state_folder / "scores.json", ScoreSettings()
    if exists(path):
        stored = read_json(path)
        try:
            require_known_version(stored.pop("format_version"), path)
            settings = ScoreSettings(**stored)
        except (KeyError, TypeError) as error:
            raise QpcellsError(f"{path} does not hold score settings. Delete it.") from error
    if given := {name: value for name, value in changes.items() if value is not None}:
        settings = replace(settings, **given)
        write_whole(path, json_bytes({"format_version": FORMAT_VERSION, **asdict(settings)}))
    return settings


def tissue_of(slide: Slide, image_type: ImageType | None) -> BaseGeometry:
    seen = slide.description
    if seen.is_colour and image_type is not ImageType.FLUORESCENCE:
        return find_tissue(Looks(slide).overview, seen.width, seen.height)
    try:
        channels = nuclear_channels(None, seen.channels)
    except QpcellsError:  # any signal shows where tissue is
        channels = [0]
    return NuclearSignal(slide, channels).tissue()


def refresh_scores(project: Project, image: ImageEntry, edit: Edit, slide: Slide | None) -> None:
    """With no slide, margins that need its tissue stay as they are."""
    seen: Description | None = slide.description if slide else image.description
    if seen and seen.pixel_size:
        record = edit.record or current_record(project, image, edit.data.index)
        tissue = (
            cache(lambda: tissue_of(slide, edit.image_type or edit.data.image_type))
            if slide
            else None
        )
        write_scores(edit, record, seen, score_settings(project), tissue)
