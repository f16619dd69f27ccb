"""The compact network's output grid and channels, shared by training and decoding."""

import numpy as np

USUAL_PIXEL_UM = 0.5

STRIDE_PX = 4
"""One output cell covers this many input pixels each way."""

ALIGN_PX = 16
"""Inputs must start and end on this grid, or the coarsest level sees other pixels."""

MARGIN_PX = 96
"""Pixels further from a tile's core cannot influence its nuclei, at the usual depth."""

OUTPUT_MARGIN_PX = 20
"""The part left for decoding: a cell more than it needs, so that bands keep to whole cells."""

RAYS = 32
RAY_ANGLES = np.arange(RAYS) * (2 * np.pi / RAYS)
RAY_DIRECTIONS = np.stack([np.cos(RAY_ANGLES), np.sin(RAY_ANGLES)], axis=1)

TYPICAL_RADIUS_PX = 6.0
"""Rays are predicted as the logarithm of their length over this."""

CENTRE_SIGMA_PX = 2.4
"""Width of the Gaussian that marks a nucleus in the centre map."""

FULL_VOTE = 2 * np.pi * CENTRE_SIGMA_PX**2 / STRIDE_PX**2
"""What that Gaussian adds up to over the grid."""

CENTRE = 0
OFFSET = slice(1, 3)
LOG_RAYS = slice(3, 3 + RAYS)
CLASS_LOGITS = slice(3 + RAYS, None)
