"""Runs under deepcell's Python 3.10, so it imports nothing of qpcells.

`worker.py [MODEL_FOLDER]` answers each array of floats on its input with one of labels.
"""

import io
import os
import sys
from typing import IO

import numpy as np

PIXEL_SIZE_UM, _TILE_PX = 0.5, 256


def send(stream: IO[bytes], array: np.ndarray) -> None:
    packed = io.BytesIO()
    np.save(packed, array, allow_pickle=False)
    stream.write(packed.tell().to_bytes(8, "little") + packed.getvalue())
    stream.flush()


def receive(stream: IO[bytes]) -> np.ndarray | None:
    size = int.from_bytes(stream.read(8), "little")
    data = stream.read(size)
    return np.load(io.BytesIO(data), allow_pickle=False) if size and len(data) == size else None


def main() -> None:
    # TensorFlow and deepcell print, which must not mix with the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    import tensorflow
    from deepcell.applications import Mesmer

    for gpu in tensorflow.config.list_physical_devices("GPU"):
        tensorflow.config.experimental.set_memory_growth(gpu, True)
    folder = sys.argv[1:]
    mesmer = Mesmer(
        tensorflow.keras.models.load_model(folder[0], compile=False) if folder else None
    )
    while (nuclear := receive(sys.stdin.buffer)) is not None:
        height, width = nuclear.shape
        # deepcell fails on a picture that is larger than its tile one way and smaller the other.
        padded = np.pad(nuclear, [(0, max(_TILE_PX - side, 0)) for side in (height, width)])
        no_membrane = np.stack([padded, np.zeros_like(padded)], axis=-1)[None]
        labels = mesmer.predict(no_membrane, image_mpp=PIXEL_SIZE_UM, compartment="nuclear")
        send(answers, labels[0, :height, :width, 0].astype(np.int32))


if __name__ == "__main__":
    main()
