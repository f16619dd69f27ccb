"""Teach he-nuclei another stain, from a few real labels and from H&E that is rendered in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator

from qpcells.core.classes import NUCLEUS
from qpcells.core.images import ImageType
from qpcells.models.compact.layout import USUAL_PIXEL_UM
from qpcells.models.store import open_model
from qpcells.training import he_nuclei, shipping
from qpcells.training.fields import Field, load_field
from qpcells.training.optimiser import Schedule
from qpcells.training.sampling import Style
from qpcells.training.shipping import Images, Source
from qpcells.training.validation import Validator

CLASSES = {NUCLEUS: [0, 170, 80]}


@dataclass(frozen=True)
class Restaining:
    name: str
    stain: ImageType
    look: str
    """The stain, as the model's card names it."""
    tissue: str
    sources: Mapping[str, Source]
    rendered: Mapping[str, float]
    """The H&E datasets that are restained, and their shares of the crops."""
    render: Callable[[Field, Generator], Field]
    repeats: int

    def train(
        self,
        training: Images,
        validation: Images,
        he: Path,
        out: Path,
        work: Path,
        steps: int,
        device: str,
    ) -> None:
        start, classes, rng = open_model("he-nuclei"), list(CLASSES), np.random.default_rng(0)
        validator = Validator({n: (i, {}) for n, i in validation.items()}, classes, USUAL_PIXEL_UM)
        network, style = shipping.one_class(start), Style(stain=self.stain)
        run = shipping.Training(self.name, network, validator, style, work, device)
        shares = [
            (self.sources[n].share, [load_field(i, USUAL_PIXEL_UM, classes, {}) for i in images])
            for n, images in training.items()
        ]
        for name, fields in he_nuclei.sections(he, self.rendered, self.repeats).items():
            shares.append((self.rendered[name], [self.render(field, rng) for field in fields]))
        run.stage(shares, steps, Schedule(rate=0.004, falling_share=0.9))
        rows = shipping.data_rows(self.sources, training, validation)
        rows += he_nuclei.rendered_rows(self.rendered, self.look)
        run.ship(out, rows, start, classes=CLASSES, tissue=self.tissue)
