"""Render multiplexed fluorescence at 0.5 µm a pixel. It is not real."""

import cv2
import numpy as np
import tifffile

CHANNELS = ("DAPI", "CD3", "CD8", "CD20", "CD68", "PanCK")
_KINDS = ("CD3", "CD3 CD8", "CD20", "CD68", "PanCK", "")
_SPACING_PX, _CAMERA_OFFSET = 21, 100


def render_multiplex(width, height, seed=0, channels=CHANNELS, positives=_KINDS):
    """Return (channels, H, W) pixels, and each cell's centre and positive markers."""
    rng, planes = np.random.default_rng(seed), np.zeros((len(channels), height, width), np.float32)
    grid = np.mgrid[20 : width - 20 : _SPACING_PX, 20 : height - 20 : _SPACING_PX].reshape(2, -1).T
    centres = grid + rng.integers(-3, 4, grid.shape)
    centres = centres[np.hypot(*(2 * centres / (width, height) - 1).T) < 0.95]
    kinds = [positives[at] for at in rng.integers(len(positives), size=len(centres))]
    for (x, y), kind in zip(centres.tolist(), kinds, strict=True):
        axes, turn = rng.integers(5, 8, 2), rng.uniform(0, 180)
        cv2.ellipse(planes[0], (x, y), axes.tolist(), turn, 0, 360, (rng.uniform(0.6, 1),), -1)
        for marker in kind.split():
            plane, level = planes[channels.index(marker)], rng.uniform(0.6, 1)
            cv2.ellipse(plane, (x, y), (axes + 2).tolist(), turn, 0, 360, (level,), -1)
            cv2.ellipse(plane, (x, y), (axes - 1).tolist(), turn, 0, 360, (0.4 * level,), -1)
    for plane in planes:
        plane *= 1 + 0.3 * rng.standard_normal(plane.shape, np.float32)
        plane[:] = cv2.GaussianBlur(plane, (0, 0), 0.9)
    pixels = rng.poisson(_CAMERA_OFFSET + 3000 * np.maximum(planes, 0))
    return pixels.astype(np.uint16), centres + 0.5, kinds


def write_multiplex(path, planes, channels=CHANNELS, pixel_um=0.5):
    """Save a tiled, pyramidal OME-TIFF."""
    about = {
        "axes": "CYX",
        "Channel": {"Name": list(channels)},
        "Name": "Synthetic, rendered by qpcells",
    }
    about |= {"PhysicalSizeX": pixel_um, "PhysicalSizeY": pixel_um}
    options = {"tile": (256, 256), "compression": "zlib", "photometric": "minisblack"}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(planes, subifds=1, metadata=about, **options)
        size = planes.shape[2] // 4, planes.shape[1] // 4
        small = [cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in planes]
        tiff.write(np.stack(small), subfiletype=1, **options)
    return path
