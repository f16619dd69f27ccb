"""Print the CPU seconds that StarDist's network alone needs for an area. Run by `speed.py`.

The weights are random, which does not change the time. StarDist gets its cheap setting of
0.5 µm a pixel, one thread, a warm-up, its faster tile size, and no overlap between tiles.
"""

import sys
import time

import numpy as np
import tensorflow as tf
from stardist.models import Config2D, StarDist2D


def main(area_mm2: float) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    model = StarDist2D(Config2D(n_channel_in=3, grid=(2, 2), n_rays=32), basedir=None)

    def seconds(side: int, tiles: int) -> float:
        tile = np.random.default_rng(0).random((1, side, side, 3), np.float32)
        model.keras_model.predict_on_batch(tile)
        started = time.process_time()
        for _ in range(tiles):
            model.keras_model.predict_on_batch(tile)
        return time.process_time() - started

    side = min((512, 1024), key=lambda side: seconds(side, (2048 // side) ** 2))
    tiles = area_mm2 * 4e6 / side**2
    print(seconds(side, round(tiles)) * tiles / round(tiles))


if __name__ == "__main__":
    main(float(sys.argv[1]))
