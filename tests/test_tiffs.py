"""TIFFs as users' programs write them. `test_qupath.py` has QuPath read the same files."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import tifffile
from PIL import Image

import qpcells
from qpcells import QpcellsError
from qpcells.core.images import IMAGEJ, OPENSLIDE, PixelSize
from qpcells.core.objects import Plane, unpack_colour
from qpcells.slides.writing import blocks, write_ome_tiff
from tests.support import Study
from tests.test_slides import FULL, NOISE, opened, study_of

PLANES = np.random.default_rng(0).integers(0, 4000, (2, 3, 4, 60, 80), np.uint16)
TAGS = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
OME_SIZE = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


@dataclass
class Stack:
    """`order` lists the stored axes; the others keep only their first plane."""

    name: str
    order: str
    options: dict = field(default_factory=dict)
    metadata: dict | None = field(default_factory=dict)
    singly: bool = False

    @property
    def planes(self):
        return PLANES[tuple(slice(None if axis in self.order else 1) for axis in "TZCYX")]

    def write(self, folder):
        kept = [axis for axis in "TZCYX" if axis in self.order]
        pixels = self.planes.squeeze().transpose([kept.index(axis) for axis in self.order])
        metadata = None if self.metadata is None else {"axes": self.order, **self.metadata}
        options = {"photometric": "minisblack", **self.options}
        writer = {key: options.pop(key) for key in ("imagej", "byteorder") if key in options}
        with tifffile.TiffWriter(folder / self.name, **writer) as tiff:
            for part in pixels if self.singly else [pixels]:
                tiff.write(part, metadata={} if self.singly else metadata, **options)
        return folder / self.name


IMAGEJ_NM = {"imagej": True, "resolution": (0.002, 0.002)}
STACKS = [
    Stack("channels.tif", "CYX", TAGS),
    Stack("slices.tif", "ZYX", {**TAGS, "tile": (32, 32)}),
    Stack("bare.tif", "TYX", TAGS, None),
    Stack("singly.tif", "TYX", TAGS, singly=True),
    Stack("interleaved.tif", "YXC", {**TAGS, "planarconfig": "contig"}),
    Stack("planar.tif", "CYX", {**TAGS, "planarconfig": "separate"}),
    Stack("fiji.tif", "TZCYX", IMAGEJ_NM, {"unit": "nm"}),
    Stack("huge.tif", "ZCYX", {**IMAGEJ_NM, "truncate": True, "byteorder": ">"}, {"unit": "nm"}),
    Stack("a.ome.tif", "CTZYX", {"compression": "zlib"}, OME_SIZE),
]


def write_scenes(folder, size=OME_SIZE):
    parts = {
        "label image": (NOISE[:100, :120], size),
        "": (NOISE[:90], {"PhysicalSizeX": 8, "PhysicalSizeY": 8}),
        "left": (NOISE, size),
        "half of left": (NOISE[::2, ::2], size),
        "right": (NOISE[:50, :210], size),
    }
    with tifffile.TiffWriter(folder / "scenes.ome.tif") as tiff:
        for name, (rgb, scale) in parts.items():
            tiff.write(rgb, photometric="rgb", metadata={"Name": name, **scale})
    return folder / "scenes.ome.tif"


def write_ours(folder):
    rgb = np.tile(NOISE, (4, 3, 1))
    height, width, _ = rgb.shape
    pictures = (rgb[y : y + h, x : x + w] for x, y, w, h in blocks(width, height))
    with (folder / "scratch").open("w+b") as scratch:
        size = PixelSize(0.5, 0.5)
        write_ome_tiff(folder / "ours.ome.tif", pictures, width, height, size, "", scratch)
    return folder / "ours.ome.tif"


def builder_of(document):
    return document["images"][0]["serverBuilder"]


@pytest.mark.parametrize("stack", STACKS, ids=lambda stack: stack.name)
def test_a_stack_has_its_planes_and_pixel_size(stack, tmp_path, caplog):
    study = study_of(stack.write(tmp_path), pixel_size_um=None)
    stored = study.project.images[0].description
    assert (stored.size_t, stored.size_z, len(stored.channels)) == stack.planes.shape[:3]
    assert stored.pixel_size == pytest.approx((0.5, 0.5))
    assert not caplog.text
    with opened(study) as slide:
        for t, z, channel in np.ndindex(stack.planes.shape[:3]):
            ours = slide.read_channel(channel, FULL, Plane(z, t), 0, 0, 80, 60)
            assert np.array_equal(ours, stack.planes[t, z, channel])


@pytest.mark.parametrize("layouts", [("contig", "separate"), ("separate", "contig")])
def test_a_pyramids_levels_may_store_their_colours_differently(layouts, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        for step, layout in enumerate(layouts, 1):
            rgb = NOISE[::step, ::step]
            tiff.write(
                rgb if layout == "contig" else rgb.transpose(2, 0, 1),
                photometric="rgb",
                planarconfig=layout,
                tile=(64, 64),
                **({"subifds": 1} if step == 1 else {"subfiletype": 1}),
            )
    with opened(study_of(tmp_path / "a.ome.tif")) as slide:
        half = slide.scale(1.0), Plane(), 0, 0, 210, 150
        assert np.array_equal(slide.read(*half), NOISE[::2, ::2])
        assert np.array_equal(slide.read_channel(1, *half), NOISE[::2, ::2, 1])


def test_an_ome_tiff_with_a_file_for_each_channel_is_added_once(tmp_path):
    places = "".join(
        f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1"><UUID FileName="{c}.ome.tif">urn:uuid:{c}'
        "</UUID></TiffData>"
        for c in range(2)
    )
    for c in range(2):
        xml = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{c}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" '
            f'SizeX="80" SizeY="60" SizeC="2" SizeZ="1" SizeT="1">{places}</Pixels></Image></OME>'
        )
        tifffile.imwrite(tmp_path / f"{c}.ome.tif", PLANES[0, 0, c], description=xml, metadata=None)
    study = Study(qpcells.new(tmp_path / "study", sorted(tmp_path.glob("*.tif"))).path)
    assert len(study.project.images) == 1
    with opened(study) as slide:
        assert np.array_equal(slide.read_channel(1, FULL, Plane(), 0, 0, 80, 60), PLANES[0, 0, 1])


def test_pages_that_qupath_was_told_are_channels(tmp_path):
    study = study_of(Stack("a.tif", "TYX", TAGS, None).write(tmp_path))

    def swap(document):
        builder_of(document)["args"] += ["--dims", "xytzc"]
        builder_of(document)["metadata"]["sizeT"] = 1

    study.rewrite(swap)
    with opened(study) as slide:
        assert np.array_equal(slide.read_channel(1, FULL, Plane(), 0, 0, 80, 60), PLANES[1, 0, 0])
    Stack("a.tif", "TYX", {"imagej": True}).write(tmp_path)
    with pytest.raises(QpcellsError, match="--dims"):
        opened(study)


def test_planes_that_qupath_numbers_otherwise_are_refused(tmp_path):
    study = study_of(STACKS[-1].write(tmp_path))

    def as_imagej_sees_it(document):
        builder_of(document).update(providerClassName=IMAGEJ, args=[])
        builder_of(document)["metadata"].update(sizeZ=24, sizeT=1)

    study.rewrite(as_imagej_sees_it)
    with pytest.raises(QpcellsError, match=r"24 slices and 1 time points, .* as 3 and 2"):
        opened(study)


def test_cells_go_on_the_one_focal_plane_that_openslide_shows(section, tmp_path):
    header = {"description": "Aperio Image Library\n|AppMag = 20|MPP = 0.5", "metadata": None}
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        tiff.write(section[0], tile=(256, 256), **header)
        tiff.write(section[0][::8, ::8], **header)
        for _ in range(2):
            tiff.write(np.full_like(section[0], 240), tile=(256, 256), **header)
    study = study_of(tmp_path / "a.svs", pixel_size_um=None)
    (image,) = study.project.images
    assert (image.builder["providerClassName"], image.description.size_z) == (OPENSLIDE, 1)
    study.infer()
    assert len(study.index()) > 0.9 * len(section[1])
    assert not study.index().planes.any()


def test_each_scene_is_added_but_no_label_overview_or_level(tmp_path, caplog):
    path = write_scenes(tmp_path)
    added = qpcells.new(tmp_path / "study", path).added
    assert [(image.name, image.builder["args"], image.description.width) for image in added] == [
        ("scenes.ome.tif - left", ["--series", "2"], 420),
        ("scenes.ome.tif - right", ["--series", "4"], 210),
    ]
    assert "Series 3 of scenes.ome.tif was left out" in caplog.text
    assert qpcells.new(tmp_path / "study", path).added == []


def test_scenes_without_a_pixel_size_are_added_too(tmp_path):
    added = study_of(write_scenes(tmp_path, {})).project.images
    assert [image.name.partition(" - ")[2] for image in added] == ["Series 1", "left", "right"]


def test_channels_keep_their_colours_or_get_distinct_ones(tmp_path):
    listed = {"axes": "CYX", "Channel": {"Name": ["DAPI", "CD3"], "Color": [65535, -65281]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", PLANES[0, 0, :2], metadata=listed)
    tifffile.imwrite(tmp_path / "b.ome.tif", PLANES.reshape(24, 60, 80), metadata={"axes": "CYX"})
    study = Study(qpcells.new(tmp_path / "study", sorted(tmp_path.glob("*.tif"))).path)
    own, given = (
        [unpack_colour(channel["color"]) for channel in image.builder["metadata"]["channels"]]
        for image in study.project.images
    )
    assert own == [(0, 0, 255), (255, 255, 0)]
    assert len(set(given)) == 24


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr"])
def test_colours_that_would_be_misread_are_refused(mode, tmp_path):
    Image.fromarray(NOISE).convert(mode).save(tmp_path / "a.tif")
    with pytest.raises(QpcellsError, match=f"a.tif stores its colours as {mode.upper()}"):
        study_of(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("pixels", "options", "cause"),
    [
        (NOISE, {"compression": "lzma"}, "compressed as LZMA"),
        (PLANES[0, 0, 0].astype("u4"), {}, "pixels are uint32"),
        (PLANES[0], {"photometric": "minisblack", "metadata": {"axes": "ZCYX"}}, "order of the"),
        (np.stack([NOISE] * 2), {"metadata": {"axes": "CYXS"}}, "several samples"),
        (
            PLANES[0, 0].astype("u1"),
            {"photometric": "minisblack", "planarconfig": "separate"},
            "share a page",
        ),
        (None, {}, "palette"),
    ],
)
def test_what_qupath_cannot_show_is_added_with_the_cause(pixels, options, cause, tmp_path, caplog):
    if pixels is None:
        Image.fromarray(NOISE).quantize().save(path := tmp_path / "a.png")
    else:
        tifffile.imwrite(path := tmp_path / "a.tif", pixels, **options)
    assert len(study_of(path).project.images) == 1
    assert "QuPath cannot show it" in caplog.text
    assert cause in caplog.text
