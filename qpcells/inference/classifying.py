"""Classify cells that were found already."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from qpcells.core.cells import CellIndex
from qpcells.core.pixels import Rgb
from qpcells.inference.detector import one_thread_each
from qpcells.inference.tiling import tiles_around
from qpcells.models.compact.layout import MARGIN_PX
from qpcells.models.compact.network import CompactNetwork
from qpcells.models.devices import Device
from qpcells.models.finding import Finder
from qpcells.models.hovernet.network import HoverNet
from qpcells.models.resnet import cut_patches
from qpcells.models.store import Model
from qpcells.slides.slide import Slide

_PATCHES_A_BATCH = 256


class Classifier:
    """Asks any recipe's model for the class at given points."""

    def __init__(self, model: Model, device: Device, balanced: bool = False) -> None:
        """With `balanced`, a patch classifier takes all classes as equally common."""
        self._pixel_size_um, self._device, self._balanced = (
            model.card.pixel_size_um,
            device,
            balanced,
        )
        network = model.network().eval()
        self._network = network.folded() if isinstance(network, Finder) else network
        self._margin_px = network.margin_px if isinstance(network, Finder) else MARGIN_PX
        device.place(self._network)

    def classify(
        self, slide: Slide, cells: CellIndex, workers: int, read: Callable[..., Rgb] | None = None
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Return each cell's class and its probability."""
        scale = slide.scale(self._pixel_size_um)
        classes, confidence = np.zeros(len(cells), np.int32), np.zeros(len(cells), np.float32)

        def work(job: tuple) -> None:
            tile, rows = job
            corner = np.array([tile.left, tile.top]) - self._margin_px
            rgb = (read or slide.read)(
                scale,
                tile.plane,
                int(corner[0]),
                int(corner[1]),
                tile.width + 2 * self._margin_px,
                tile.height + 2 * self._margin_px,
            )
            best = (
                self._logits(rgb, cells.xy_px[rows] / scale.step_px - corner)
                .softmax(dim=1)
                .max(dim=1)
            )
            classes[rows], confidence[rows] = best.indices.cpu().numpy(), best.values.cpu().numpy()

        with one_thread_each(), ThreadPoolExecutor(workers) as pool:
            list(pool.map(work, tiles_around(cells, scale)))
        return classes, confidence

    @torch.inference_mode()
    def _logits(self, rgb: Rgb, xy_px: NDArray[np.float64]) -> torch.Tensor:
        where, dtype = self._device.where, self._device.dtype
        if isinstance(self._network, CompactNetwork | HoverNet):
            logits, inset = self._network.class_logits(torch.from_numpy(rgb)[None].to(where))
            shares = (xy_px - inset) / (np.array(rgb.shape[1::-1]) - 2 * inset)
            places = torch.from_numpy(2 * shares - 1).float().to(where)
            return functional.grid_sample(logits.float(), places[None, None], align_corners=False)[
                0, :, 0
            ].T
        patches = torch.from_numpy(cut_patches(rgb, xy_px)).split(_PATCHES_A_BATCH)
        logits = torch.cat(
            [self._network((part.to(where) / 255).to(dtype)) for part in patches]
        ).float()
        return logits if self._balanced else logits + self._network.get_buffer("log_prior").float()
