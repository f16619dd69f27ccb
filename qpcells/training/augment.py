"""Changes of stain, focus and compression, as between laboratories and scanners."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from qpcells.core.stains import H_AND_E, OPTICAL_DENSITY

_STAINS = H_AND_E.matrix()
_UNMIX = np.linalg.inv(_STAINS)


def restain(rgb: NDArray[np.uint8], rng: Generator, strength: float) -> NDArray[np.uint8]:
    """Vary each stain's amount and hue, the contrast and the lamp. Strength 1 is hard."""
    amount = np.exp(rng.normal(0, 0.2 * strength) + rng.normal(0, 0.25 * strength, 3))
    stains = _STAINS + rng.normal(0, 0.07 * strength, (3, 3))
    mixing = (_UNMIX * amount) @ stains
    # Fading and cheap optics pull all colours towards grey.
    grey = rng.uniform(-0.25, 0.35) * strength
    mixing = mixing @ ((1 - grey) * np.eye(3) + grey / 3)
    lamp = rng.normal(0, 0.04 * strength) + rng.normal(0, 0.02 * strength, 3)
    contrast = np.exp(rng.normal(0, 0.15 * strength))
    density = cv2.LUT(rgb, ((OPTICAL_DENSITY / 0.35) ** contrast * 0.35).astype(np.float32))
    exponent = cv2.transform(density, np.column_stack([-np.log(10) * mixing.T, lamp]))
    return np.asarray(cv2.convertScaleAbs(cv2.exp(exponent), alpha=255), np.uint8)


def rescan(rgb: NDArray[np.uint8], rng: Generator, strength: float) -> NDArray[np.uint8]:
    """Blur or sharpen, add noise, and compress, each only some of the time."""
    picture: cv2.typing.MatLike = rgb
    optics = rng.random()
    if optics < 0.25 * strength:
        picture = cv2.GaussianBlur(picture, (0, 0), rng.uniform(0.4, 1.5))
    elif optics < 0.32 * strength:
        coarse = rng.uniform(0.45, 0.8)
        small = cv2.resize(picture, None, fx=coarse, fy=coarse, interpolation=cv2.INTER_AREA)
        picture = cv2.resize(small, rgb.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    elif optics < 0.45 * strength:
        gain = rng.uniform(0.3, 1.2)
        picture = cv2.addWeighted(picture, 1 + gain, cv2.GaussianBlur(picture, (5, 5), 1), -gain, 0)
    if rng.random() < 0.15 * strength:
        noise = rng.integers(0, 256, rgb.shape, np.uint8)
        size = rng.uniform(0.02, 0.1)
        picture = cv2.addWeighted(picture, 1, noise, size, -127.5 * size)
    if rng.random() < 0.4 * strength:
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(30, 90))]
        _, encoded = cv2.imencode(".jpg", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR), quality)
        picture = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
    return np.asarray(picture, np.uint8)
