import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from qpcells.core.cells import Cells
from qpcells.core.objects import Annotation
from qpcells.projects.javastream.nodes import (
    MAGIC,
    SERIALIZABLE,
    DamagedStreamError,
    Descriptor,
    Instance,
    ObjectArray,
    String,
)
from qpcells.projects.javastream.reader import read_stream
from qpcells.projects.javastream.records import Records
from qpcells.projects.javastream.writer import write_stream
from qpcells.projects.qpdata import classes
from qpcells.projects.qpdata.document import DataFile, UnreadableDataError
from qpcells.projects.qpdata.objects import PathObject
from qpcells.projects.qpdata.rois import roi_node, roi_shape
from tests.stress.exercise import exercise
from tests.support import FIXTURES, discs

SEEDS = [
    (FIXTURES / f"0.7.0/{case}/data/1/data.qpdata").read_bytes()
    for case in ("cells", "roi-types", "state", "uuid-layout")
]


def stream_of(*items):
    file = io.BytesIO()
    write_stream(file, items)
    return file


@given(st.text())
def test_text_survives(text):
    (read,) = read_stream(stream_of(String.of(text)))
    assert read.text == text


def test_text_is_in_javas_modified_utf8():
    assert String.of("\0é🔬").data == bytes.fromhex("c080 c3a9 eda0bd edb4ac")
    assert stream_of(String.of("a" * 70_000)).getvalue()[4] == 0x7C


@given(
    st.sampled_from(SEEDS),
    st.lists(st.tuples(st.integers(0), st.binary(max_size=4)), min_size=1, max_size=3),
    st.booleans(),
)
def test_a_damaged_file_is_refused_cleanly_or_rewritten_exactly(seed, edits, packed):
    content = bytearray(seed)
    for position, new in edits:
        at = position * 7919 % len(content)
        content[at : at + max(len(new), 1)] = new
    assert exercise(bytes(content), packed) in (True, False)


@pytest.mark.parametrize("packed", [False, True])
def test_a_file_cut_anywhere_in_its_objects_is_refused(packed):
    content = SEEDS[0]
    end_of_objects = content.index(b"PROJECT_ENTRY_ID") - 200
    assert not any(exercise(content[:length], packed) for length in range(0, end_of_objects, 97))


def test_deep_nesting_is_refused():
    array = stream_of(ObjectArray(classes.OBJECTS, [None])).getvalue()[:-1]
    again = b"\x75\x71\x00\x7e\x00\x00\x00\x00\x00\x01"
    with pytest.raises(DamagedStreamError, match="nested"):
        read_stream(io.BytesIO(array + again * 100_000))


def test_a_huge_length_is_refused_without_allocating():
    with pytest.raises(DamagedStreamError, match="cut short"):
        read_stream(io.BytesIO(MAGIC + b"\x7c" + (2**60).to_bytes(8)))


def test_deeply_nested_wkb_is_refused():
    roi = roi_node(shapely.MultiPolygon([shapely.box(0, 0, 1, 1)]), Annotation(None).plane)
    roi.get("wkb").data = b"\0\0\0\0\7\0\0\0\1" * 200_000
    with pytest.raises(DamagedStreamError):
        roi_shape(roi)


def test_an_object_that_is_its_own_child_does_not_loop():
    data = DataFile.empty({}, Path("x"))
    data.root.children = [data.root.node]
    assert not DataFile.parse(stream_of(*data.items), Path("x")).counts()


def test_nothing_that_a_stream_names_is_imported_or_run(tmp_path):
    named = ["this", "antigravity.geohash", "os.system", "subprocess.Popen"]
    objects = [Instance(Descriptor(name, 1, SERIALIZABLE).complete(), [[]]) for name in named]
    (tmp_path / "stream").write_bytes(stream_of(*objects).getvalue())
    code = """
import sys
from qpcells.projects.javastream.reader import read_stream
file, events = open(sys.argv[1], "rb"), []
sys.addaudithook(lambda event, _: events.append(event))
print(len(read_stream(file)), events)"""
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "stream"], capture_output=True, text=True
    )
    assert done.stdout.strip() == "4 []"


@pytest.fixture
def crowded(study):
    cells = discs(np.random.default_rng(0).random((30_000, 2)) * 1e4, ("A", "B: C", ""))
    study.add(cells)
    return study, cells


def test_many_cells_stay_in_the_file(crowded):
    study, cells = crowded
    with study.read() as data:
        assert sum(not isinstance(item, Records) for item, _ in data.detections) < 10
    read, cells = study.cells(), cells.take(np.lexsort(cells.index.xy_px.T))
    assert np.array_equal(read.index.ids, cells.index.ids)
    assert np.array_equal(read.outlines.vertices, cells.outlines.vertices)
    assert np.array_equal(read.measurements["Score"], cells.measurements["Score"])


def test_removing_the_cells_that_define_shared_things_keeps_the_rest_whole(crowded):
    study, _ = crowded
    before = study.index()
    gone = np.random.default_rng(1).random(len(before)) < 0.5
    gone[np.unique(before.class_index, return_index=True)[1]] = True
    study.delete(gone)
    assert np.array_equal(study.index().ids, before.ids[~gone])
    assert study.index().class_counts() == before.take(~gone).class_counts()
    assert exercise(study.data_path().read_bytes(), packed=False)


def test_a_property_may_refer_to_a_packed_cell(crowded):
    study, _ = crowded
    path = study.data_path()
    items = read_stream(io.BytesIO(path.read_bytes()))
    cell = DataFile(items, path).root.children[20_000]
    items.insert(-1, ObjectArray(classes.OBJECTS, [cell]))
    path.write_bytes(stream_of(*items).getvalue())
    assert exercise(path.read_bytes(), packed=True)

    study.delete([20_000, 20_001])
    with study.read() as data:
        assert PathObject(data.items[-2].items[0]).id == PathObject(cell).id
        assert len(Cells.join(list(data.batches()))) == 29_998


def test_a_file_without_a_hierarchy_is_not_an_empty_image():
    items = DataFile.empty({}, Path("x")).items
    with pytest.raises(UnreadableDataError, match="ends before its objects"):
        DataFile.parse(stream_of(*items[:3]), Path("x"))
