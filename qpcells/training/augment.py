"""Changes of stain, focus and compression, as between laboratories and scanners."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from qpcells.core.fluorescence import FULL_DENSITY, as_picture
from qpcells.core.images import ImageType
from qpcells.core.stains import H_AND_E, H_DAB, OPTICAL_DENSITY
from qpcells.training.negatives import smooth_noise

_STAINS = {ImageType.HE: H_AND_E.matrix(), ImageType.IHC: H_DAB.matrix()}
_UNMIX = {stain: np.linalg.inv(matrix) for stain, matrix in _STAINS.items()}
_GLOW = (OPTICAL_DENSITY / FULL_DENSITY).astype(np.float32)


def restain(
    rgb: NDArray[np.uint8], rng: Generator, strength: float, stain: ImageType
) -> NDArray[np.uint8]:
    """Vary each stain's amount and hue, the contrast and the lamp. Strength 1 is hard."""
    amount = np.exp(rng.normal(0, 0.2 * strength) + rng.normal(0, 0.25 * strength, 3))
    stains = _STAINS[stain] + rng.normal(0, 0.07 * strength, (3, 3))
    mixing = (_UNMIX[stain] * amount) @ stains
    # Fading and cheap optics pull all colours towards grey.
    grey = rng.uniform(-0.25, 0.35) * strength
    mixing = mixing @ ((1 - grey) * np.eye(3) + grey / 3)
    lamp = rng.normal(0, 0.04 * strength) + rng.normal(0, 0.02 * strength, 3)
    contrast = np.exp(rng.normal(0, 0.15 * strength))
    density = cv2.LUT(rgb, ((OPTICAL_DENSITY / 0.35) ** contrast * 0.35).astype(np.float32))
    exponent = cv2.transform(density, np.column_stack([-np.log(10) * mixing.T, lamp]))
    return np.asarray(cv2.convertScaleAbs(cv2.exp(exponent), alpha=255), np.uint8)


def rescan(
    rgb: NDArray[np.uint8], rng: Generator, strength: float, zoom: float = 1
) -> NDArray[np.uint8]:
    """Blur or sharpen, add noise, and compress, each only some of the time."""
    picture: cv2.typing.MatLike = rgb
    optics = rng.random()
    if optics < 0.25 * strength:
        picture = cv2.GaussianBlur(picture, (0, 0), rng.uniform(0.4, 1.5 * zoom))
    elif optics < 0.32 * strength:
        coarse = rng.uniform(0.45 / zoom, 0.8)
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


def relight(rgb: NDArray[np.uint8], rng: Generator, strength: float) -> NDArray[np.uint8]:
    """Vary a fluorescence picture's exposure, contrast, haze, focus and noise."""
    size, glow = len(rgb), _GLOW[rgb[..., 0]]
    glow = glow ** np.float32(np.exp(rng.normal(0, 0.25 * strength)))
    glow *= np.exp(rng.normal(-0.15, 0.45 * strength) + 0.2 * strength * smooth_noise(size, 3, rng))
    if rng.random() < 0.3 * strength:
        glow = np.asarray(cv2.GaussianBlur(glow, (0, 0), rng.uniform(0.5, 1.5)), np.float32)
    if rng.random() < 0.4:
        glow += rng.uniform(0, 0.2 * strength) * np.exp(0.5 * smooth_noise(size, 4, rng))
    if rng.random() < 0.15:
        glow = np.minimum(glow, np.float32(rng.uniform(0.6, 1.1)))
    if rng.random() < 0.5 * strength:
        noise = np.exp(rng.uniform(np.log(0.02), np.log(0.35))) * np.sqrt(glow + 0.01)
        glow += noise * rng.standard_normal(glow.shape, np.float32)
    return as_picture(np.maximum(glow, 0).astype(np.float32))


def adjust(rgb: NDArray[np.uint8], rng: Generator) -> NDArray[np.uint8]:
    """Vary brightness, contrast and saturation, and add noise, as Swiderska-Chadaj et al. did."""
    brightness, contrast, saturation = rng.uniform(0.75, 1.25, 3)
    mixing = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) / 3)
    offset = brightness * (1 - contrast) * np.mean(cv2.mean(rgb)[:3])
    colours = cv2.transform(rgb.astype(np.float32), np.column_stack([mixing, [offset] * 3]))
    noise = rng.standard_normal(rgb.shape, np.float32) * np.float32(255 * rng.uniform(0, 0.03))
    return np.clip(colours + noise, 0, 255).astype(np.uint8)
