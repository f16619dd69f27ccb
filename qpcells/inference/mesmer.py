"""Find nuclei with Mesmer, in a child process."""

import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qpcells.core.errors import QpcellsError
from qpcells.inference.detector import Detector
from qpcells.inference.tiling import REACH_PX
from qpcells.models.devices import Device
from qpcells.models.finding import Nuclei, nuclei_of_labels
from qpcells.models.mesmer import environment, worker
from qpcells.models.store import Model

_FAINTEST = 0.03  # of the slide's bright nuclei; Mesmer stretches each tile, and its noise


class MesmerDetector(Detector):
    """Takes the nuclear signal as floats. Its masks become star-shaped outlines, like ours."""

    margin_px, largest_tile_px, reach_px, draws_outlines = 64, 896, REACH_PX, True
    takes_floats = True

    def __init__(self, model: Model, device: Device) -> None:
        self.device, self._lock = device, threading.Lock()
        weights = environment.find_weights(model.path)
        # Isolated mode keeps our own packages out of its way.
        self._command: list[str | Path] = [
            environment.find_python(),
            "-I",
            worker.__file__,
            *filter(None, [weights]),
        ]

    @contextmanager
    def running(self) -> Iterator[None]:
        with tempfile.TemporaryFile() as self._log:
            self._child = subprocess.Popen(  # noqa: S603 - the user's own Python
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
            )
            try:
                yield
            finally:
                self._child.kill()
                with suppress(OSError):
                    self._child.communicate()

    def _labels(self, shares: NDArray[np.float32]) -> NDArray[np.int32]:
        assert self._child.stdin
        assert self._child.stdout
        with self._lock:
            with suppress(OSError):
                worker.send(self._child.stdin, shares)
                if (labels := worker.receive(self._child.stdout)) is not None:
                    return labels
            status = self._child.wait()
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
        raise QpcellsError(
            f"Mesmer stopped: {lines[-1] if lines else f'exit status {status}'}. Check its token "
            "or "
            f"model folder, and that {self._command[0]} has deepcell."
        )

    def detect(self, rgb: NDArray, corner_px: tuple[int, int]) -> Nuclei:
        labels = np.zeros(rgb.shape, np.int32) if rgb.max() < _FAINTEST else self._labels(rgb)
        found = nuclei_of_labels(labels, self.margin_px, rgb, rgb[None], _FAINTEST)
        unscored = np.full_like(found.class_probabilities, np.nan)
        return replace(found, score=unscored[:, 0], class_probabilities=unscored)
