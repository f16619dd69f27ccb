"""Learning from counts: a model says where the counted cells most likely are."""

from dataclasses import replace

import cv2
import numpy as np

from qpcells.core.classes import NUCLEUS
from qpcells.datasets.labelled import LabelledImage, Labels, within
from qpcells.models.devices import Device
from qpcells.models.finding import Finder, find_nuclei
from qpcells.models.store import Model
from qpcells.training.fields import Field, load_field, rays_of, resized_mask

_FAINTEST = 0.01
_TRUSTED_PX = 8


def place_count(field: Field, folded: Finder, device: Device) -> Field:
    """Label a counted field's best candidates, as many as were counted, and no others.

    If there are too few, the rest could be anywhere, so only the ground near those found teaches.
    """
    if not field.count:
        return field
    found = find_nuclei(folded, field.rgb, _FAINTEST, device)
    xy = found.outline_px.mean(axis=1)
    inside = ((xy >= 0) & (xy < field.rgb.shape[1::-1])).all(axis=1) & within(field.known, xy)
    best = np.flatnonzero(inside)[np.argsort(-found.score[inside], kind="stable")][: field.count]
    known = field.known
    if len(best) < field.count:
        near = np.zeros(field.rgb.shape[:2], np.uint8)
        for x, y in xy[best].astype(int).tolist():
            cv2.circle(near, (x, y), _TRUSTED_PX, (1,), -1)
        known = near > 0
    return replace(
        field,
        xy_px=xy[best].astype(np.float32),
        rays_px=rays_of(found.outline_px[best]),
        allowed_classes=np.ones((len(best), field.allowed_classes.shape[1]), bool),
        known=known,
        count=None,
    )


def with_places(image: LabelledImage, teacher: Model, device: Device) -> LabelledImage:
    """Return a counted image with its cells as points, for networks that work at other scales."""
    if image.labels().count is None:
        return image
    size = teacher.card.pixel_size_um
    field = place_count(
        load_field(image, size, [NUCLEUS], {}), device.place(teacher.finder().folded()), device
    )
    known = None if field.known is None else resized_mask(field.known, image.rgb().shape)
    labels = Labels(
        field.xy_px * np.float64(size / image.pixel_size_um), [""] * len(field.xy_px), known=known
    )
    return replace(image, labels=lambda: labels)
