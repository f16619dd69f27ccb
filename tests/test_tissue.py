import cv2
import numpy as np
import pytest
import shapely

from qpcells.core.images import ImageType
from qpcells.slides.overview import Overview
from qpcells.slides.tissue import find_tissue

GLASS = (240, 236, 239)
PENS = {
    "blue": (40, 70, 170),
    "green": (40, 140, 100),
    "black": (25, 25, 30),
    "red": (205, 45, 50),
    "pale blue": (110, 170, 220),
}


def overview_of(rgb, shrink):
    """Take a picture at 2 µm a pixel as a slide at 0.5."""
    small = cv2.resize(rgb, None, fx=1 / shrink, fy=1 / shrink, interpolation=cv2.INTER_AREA)
    return Overview(small, (4.0 * shrink,) * 2, 2.0 * shrink)


@pytest.fixture(scope="module")
def scene():
    rng = np.random.default_rng(0)
    rgb = np.clip(rng.normal(GLASS, 1.5, (2000, 3000, 3)), 0, 255).astype(np.uint8)
    rgb[:, 2850:] = 255
    rgb[200:800, 200:900] = np.clip(rng.normal((200, 120, 180), 25, (600, 700, 3)), 0, 255)
    rgb[900:1300, 200:600] = np.clip(rng.normal((75, 45, 125), 15, (400, 400, 3)), 0, 255)
    for row, y in enumerate(range(230, 800, 39)):  # fat: cells of 90 µm with walls of 2 µm
        for x in range(1230 + row % 2 * 22, 1900, 45):
            cv2.circle(rgb, (x, y), 23, (222, 175, 205), 1)
    for place, colour in enumerate(PENS.values()):
        cv2.line(rgb, (900 + 350 * place, 1200), (1000 + 350 * place, 1800), colour, 150)
    cv2.line(rgb, (750, 150), (750, 500), PENS["green"], 120)
    cv2.line(rgb, (2600, 0), (2600, 1100), (150, 148, 150), 12)  # the coverslip's edge
    for x, y in rng.integers((2000, 100), (2500, 900), (20, 2)):
        cv2.circle(rgb, (int(x), int(y)), 8, (90, 88, 86), -1)
    return cv2.GaussianBlur(rgb, (0, 0), 0.6)


@pytest.mark.parametrize("shrink", [2, 4, 8])
def test_tissue_and_fat_are_kept_and_glass_pen_and_dust_are_not(scene, shrink):
    tissue = find_tissue(overview_of(scene, shrink), 12_000, 8_000)

    def covered(*box):
        area = shapely.box(*(4 * n for n in box))
        return tissue.intersection(area).area / area.area

    assert tissue.is_valid
    assert covered(200, 200, 650, 800) > 0.99
    assert covered(200, 900, 600, 1300) > 0.99
    assert covered(1250, 250, 1850, 750) > 0.98
    assert covered(700, 200, 800, 500) == 0
    assert covered(750, 1050, 2800, 2000) == 0
    assert covered(2000, 0, 3000, 1050) == 0


def test_bare_glass_has_no_tissue(scene):
    assert find_tissue(overview_of(scene[1400:, :700], 2), 2800, 2400).is_empty


def test_a_field_full_of_tissue_is_covered_to_its_edges(scene):
    tissue = find_tissue(overview_of(scene[300:700, 250:650], 1), 1601, 1603)
    assert tissue.equals(shapely.box(0, 0, 1601, 1603))


def test_the_stain_is_judged_by_colour(section):
    def judged(rgb):
        return Overview(np.ascontiguousarray(rgb), (1.0, 1.0), 0.5).judge_type()

    counterstain = np.full((200, 200, 3), (190, 198, 222), np.uint8)
    counterstain[::5] = (150, 105, 70)
    assert judged(section[0]) is ImageType.HE
    assert judged(counterstain) is ImageType.IHC
    assert judged(255 - section[0]) is ImageType.FLUORESCENCE
    assert judged(np.full((200, 200, 3), 180, np.uint8)) is None
