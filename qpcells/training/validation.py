"""Score a network on whole fields, and choose its detection threshold."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from qpcells.core.raster import paint_labels
from qpcells.evaluation.matching import match_points
from qpcells.evaluation.metrics import Tally, panoptic_quality
from qpcells.models.compact.decoding import decode
from qpcells.models.compact.layout import ALIGN_PX, MARGIN_PX
from qpcells.models.compact.network import CompactNetwork, normalise
from qpcells.models.devices import Device
from qpcells.training.datasets import Field

MATCH_RADIUS_UM = 3.0
THRESHOLDS = tuple(round(0.2 + 0.025 * step, 3) for step in range(17))

Scores = dict[str, dict[str, float]]


def validate(
    network: CompactNetwork,
    datasets: Mapping[str, Sequence[Field]],
    classes: Sequence[str],
    pixel_size_um: float,
    device: Device,
) -> tuple[float, Scores]:
    """Return the threshold with the best mean detection F1 over the datasets, and its scores."""
    folded = network.folded().to(device.where, device.dtype)

    def run(field: Field) -> torch.Tensor:
        height, width = field.rgb.shape[:2]
        pads = [(MARGIN_PX, MARGIN_PX + -side % ALIGN_PX) for side in (height, width)]
        rgb = torch.from_numpy(np.pad(field.rgb, [*pads, (0, 0)], constant_values=255))
        output: torch.Tensor = folded(normalise(rgb[None].to(device.where), device.dtype))
        return output[0]

    outputs = {name: [run(field) for field in fields] for name, fields in datasets.items()}

    def score(name: str, threshold: float) -> dict[str, float]:
        tally, qualities = Tally(classes), []
        for field, output in zip(datasets[name], outputs[name], strict=True):
            nuclei = decode(output, threshold)
            outlines = nuclei.outline_px + nuclei.cell_px[:, None]
            match = match_points(field.xy_px, outlines.mean(1), MATCH_RADIUS_UM / pixel_size_um)
            allowed = field.allowed_classes
            true = np.where(allowed.sum(axis=1) == 1, allowed.argmax(axis=1), -1)
            tally.add(match, true, nuclei.class_probabilities.argmax(axis=1))
            if (instances := field.source.instances()) is not None and instances.any():
                scale = pixel_size_um / field.source.pixel_size_um
                painted = paint_labels(outlines * scale, *instances.shape)
                qualities.append(panoptic_quality(instances, painted))
        scores = {"nuclei": tally.detection[1], "detection F1": tally.detection_f1}
        if qualities:
            scores["PQ"] = np.mean(qualities)
        # Where some classes have only coarse labels, a class's false calls cannot be counted.
        if tally.by_class[:, 1].sum() == tally.detection[1]:
            scores |= {f"F1 {name}": f1 for name, f1 in tally.class_f1.items() if not np.isnan(f1)}
        return {key: round(float(value), 4) for key, value in scores.items()}

    by_threshold = {t: {name: score(name, t) for name in datasets} for t in THRESHOLDS}
    best = max(THRESHOLDS, key=lambda t: sum(s["detection F1"] for s in by_threshold[t].values()))
    return best, by_threshold[best]
