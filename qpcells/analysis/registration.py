"""Line up two images of one section by their nuclei. All places are in µm."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage
from scipy.spatial import KDTree

Points = NDArray[np.float64]

MATCH_UM = 3.0
LEAST_AGREEMENT, LEAST_NUCLEI = 0.4, 12
_COARSEST_PX, _FINEST_PX, _FINEST_UM = 96, 1536, 3.0
_WINDOW_UM, _WARP_UM, _MOST_WINDOWS = 100, 25, 2500
_CONTROL_SHIFTS_UM = ((13, 7), (-7, 13), (-13, -7), (7, -13))


@dataclass(frozen=True)
class Registration:
    moved: Points
    """Where each moving point lands among the fixed ones."""
    pairs: NDArray[np.intp]
    """(N, 2) rows of moving and of fixed points, where the two images agree."""
    degrees: float
    mirrored: bool
    agreement: float
    """The share of nuclei that have a partner, beyond what chance gives: 0 to 1."""


def _turn(angle: float, mirrored: bool) -> Points:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, sin], [-sin, cos]]) * [[-1 if mirrored else 1], [1]]


def _texture(points: Points, cell_um: float, side: int) -> NDArray[np.complex64]:
    """Return the spectrum of how crowded each place is, compared with its surroundings."""
    x, y = np.clip(points / cell_um + side / 2, 0, side - 1).astype(int).T
    counts = np.bincount(y * side + x, minlength=side**2).reshape(side, side).astype(np.float32)
    fine, broad = (np.asarray(cv2.GaussianBlur(counts, (0, 0), sigma)) for sigma in (0.8, 3))
    return fft.rfft2(fine - broad)


def _rigid(moving: Points, fixed: Points) -> tuple[float, bool, Points, float]:
    """Try every turn on coarse maps, then the best one's neighbours on finer ones.

    Both sets are centred. Returns the angle, mirroring, shift, and the last map's cell size.
    """
    radii = [np.hypot(*points.T).max() for points in (moving, fixed)]
    cell_um = max(sum(radii) / _COARSEST_PX, _FINEST_UM)
    step = cell_um / max(radii[0], cell_um)
    poses = [(a, m) for m in (False, True) for a in np.arange(0, 2 * np.pi, step)]
    while True:
        side = fft.next_fast_len(
            int(1.5 * sum(radii) / cell_um + max(radii) / cell_um / 2) + 8, real=True
        )
        target, trials = _texture(fixed, cell_um, side), []
        for angle, mirrored in poses:
            spectrum = _texture(moving @ _turn(angle, mirrored), cell_um, side)
            match = fft.irfft2(target * spectrum.conj(), (side, side))
            trials.append((match.max(), angle, mirrored, int(match.argmax())))
        _, angle, mirrored, peak = max(trials)
        if cell_um < 2 * _FINEST_UM or 2 * side > _FINEST_PX:
            shift = (np.array(divmod(peak, side)[::-1]) + side // 2) % side - side // 2
            return angle, mirrored, shift * cell_um, cell_um
        cell_um, step = cell_um / 2, step / 2
        poses = [(angle + n * step, mirrored) for n in range(-3, 4)]


def _smoothed(at: Points, values: Points, wanted: Points, sigma_um: float, doubt: float) -> Points:
    """Average values around each wanted place. `doubt` is the weight of an added zero."""
    cell_um, low = sigma_um / 2, wanted.min(axis=0) - sigma_um
    width, height = ((wanted.max(axis=0) + sigma_um - low) / cell_um).astype(int) + 1
    x, y = np.clip((at - low) / cell_um, 0, (width - 1, height - 1)).astype(int).T
    places = ((wanted - low) / cell_um - 0.5).T[::-1]
    *sums, weights = (
        ndimage.map_coordinates(
            ndimage.gaussian_filter(grid.reshape(height, width).astype(float), 2, mode="constant"),
            places,
            order=1,
        )
        for grid in (
            np.bincount(y * width + x, column, width * height) for column in (*values.T, None)
        )
    )
    return np.column_stack(sums) / (weights[:, None] + doubt / (8 * np.pi))


def _by_windows(moving: Points, tree: KDTree, reach_um: float) -> Points:
    """In each window, let all pairs of nuclei within reach vote for a shift."""
    from skimage.measure import ransac  # slow to import
    from skimage.transform import AffineTransform

    _, window, sizes = np.unique(
        moving // _WINDOW_UM, axis=0, return_inverse=True, return_counts=True
    )
    members = np.split(np.argsort(window.ravel(), kind="stable"), np.cumsum(sizes)[:-1])
    members = [rows for rows in members if len(rows) >= LEAST_NUCLEI]
    thinning, centres, shifts = -(-len(members) // _MOST_WINDOWS) or 1, [], []
    bins = np.arange(-reach_um, reach_um + 1)
    for rows in members[::thinning]:
        near = KDTree(moving[rows]).sparse_distance_matrix(tree, reach_um, output_type="ndarray")
        dx, dy = (tree.data[near["j"]] - moving[rows][near["i"]]).T
        votes = np.histogram2d(dx, dy, (bins, bins))[0]
        votes = ndimage.gaussian_filter(votes, 1.5)
        if votes.max() > 0:
            centres.append(moving[rows].mean(axis=0))
            shifts.append(bins[list(np.unravel_index(votes.argmax(), votes.shape))] + 0.5)
    if len(centres) < 9:
        return moving
    at, to = np.array(centres), np.add(centres, shifts)
    affine, _ = ransac((at, to), AffineTransform, 3, reach_um / 2, rng=0)
    affine = affine or (lambda points: points)
    at, moving, rest = affine(at), affine(moving), to - affine(at)
    # A window that voted wrongly disagrees with its neighbours.
    around = np.median(rest[KDTree(at).query(at, 9)[1]], axis=1)
    trusted = np.hypot(*(rest - around).T) < 2 * MATCH_UM
    return moving + _smoothed(
        at[trusted], rest[trusted], moving, 0.6 * _WINDOW_UM * thinning**0.5, 0.01
    )


def _mutual(moving: Points, tree: KDTree, radius_um: float) -> NDArray[np.intp]:
    """Pair each moving point with its nearest fixed one, unless another is nearer to that."""
    distance, nearest = tree.query(moving, distance_upper_bound=radius_um)
    rows = np.argsort(distance)[: np.count_nonzero(np.isfinite(distance))]
    rows = rows[np.unique(nearest[rows], return_index=True)[1]]
    return np.column_stack([rows, nearest[rows]])


def register(moving: Points, fixed: Points) -> Registration:
    """Find a turn, a mirroring, a shift and a smooth warp that take `moving` onto `fixed`."""
    centres = [(points.min(axis=0) + points.max(axis=0)) / 2 for points in (moving, fixed)]
    angle, mirrored, shift, cell_um = _rigid(moving - centres[0], fixed - centres[1])
    moved, tree = (moving - centres[0]) @ _turn(angle, mirrored) + shift + centres[1], KDTree(fixed)
    moved = _by_windows(moved, tree, max(_WARP_UM, 4 * cell_um))
    for radius_um, sigma_um in [(5, 60)] * 3 + [(4, 40)] * 3 + [(MATCH_UM, 40)] * 3:
        own, other = _mutual(moved, tree, radius_um).T
        moved = moved + _smoothed(moved[own], fixed[other] - moved[own], moved, sigma_um, 2)

    pairs, paired = _mutual(moved, tree, MATCH_UM), np.zeros((len(moved), 2))
    paired[pairs[:, 0], 0] = 1
    for control in _CONTROL_SHIFTS_UM:
        paired[_mutual(moved + control, tree, MATCH_UM)[:, 0], 1] += 1 / len(_CONTROL_SHIFTS_UM)
    # Only where both images have tissue can nuclei be expected to pair up.
    overlap = np.isfinite(tree.query(moved, distance_upper_bound=5 * MATCH_UM)[0])
    found, chance = paired[overlap].sum(axis=0)
    # The search makes a few pairs out of nothing, which a small image must not pass on.
    agreement = (found - chance - LEAST_NUCLEI / 3) / max(overlap.sum() - chance, 1)
    found, chance = _smoothed(moved[overlap], paired[overlap], moved, 40, 1e-6).T
    locally = found - chance >= 0.5 * LEAST_AGREEMENT * (1 - chance)
    degrees = float(np.degrees((angle + np.pi) % (2 * np.pi) - np.pi))
    return Registration(
        moved, pairs[locally[pairs[:, 0]]], degrees, mirrored, max(float(agreement), 0)
    )
