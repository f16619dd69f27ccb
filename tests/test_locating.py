import shutil

import pytest

import qpcells
from qpcells import QpcellsError
from qpcells.projects.locating import SlideFinder, uri_parts
from tests.support import Study


@pytest.mark.parametrize(
    ("uri", "parts"),
    [
        ("file:/data/x.svs", ("", "data", "x.svs")),
        ("file:///home/u/x.ndpi", ("", "home", "u", "x.ndpi")),
        ("file:///G:/x.svs", ("G:", "x.svs")),
        ("file://nas/share/y.scn", ("//nas", "share", "y.scn")),
        ("file:////nas/H%C3%A4ma%20%231+2.svs", ("//nas", "Häma #1+2.svs")),
        ("file:/Häma.svs", ("", "Häma.svs")),
        ("https://example.org/x", None),
    ],
)
def test_uris_of_every_system(uri, parts):
    assert uri_parts(uri) == parts


@pytest.mark.parametrize(
    "root",
    ["file:/C:/Users/p%C3%A4t", "file:////nas/share", "file://nas/share", "file:/Volumes/gone"],
)
def test_a_moved_project_finds_its_slides_and_keeps_the_stored_paths(study, root):
    def move(document):
        document["uri"] = f"{root}/study/project.qpproj"
        document["images"][0]["serverBuilder"]["uri"] = f"{root}/colon.tif"

    study.rewrite(move)
    before = study.path.read_bytes()
    assert study.infer().images[0].counts
    assert study.path.read_bytes() == before


def test_slides_are_found_under_a_folder_for_this_run_only(study, tmp_path):
    (tmp_path / "archive/2024").mkdir(parents=True)
    shutil.move(tmp_path / "colon.tif", tmp_path / "archive/2024/COLON.TIF")
    assert study.infer(slides=tmp_path / "archive").images[0].counts
    with pytest.raises(QpcellsError, match=r"colon\.tif was not found.*--slides"):
        study.infer()


def test_namesakes_are_told_apart_by_their_folders_or_refused(tmp_path):
    for folder in ("case-1", "case-2"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "he.svs").touch()
    finder = SlideFinder(tmp_path, "", [tmp_path])
    assert finder.find("file:/D:/Case-2/he.svs") == tmp_path / "case-2/he.svs"
    with pytest.raises(QpcellsError, match="could be"):
        finder.find("file:/D:/case-3/he.svs")


def test_images_with_equal_names_stay_apart(study, slide_file, tmp_path):
    qpcells.new(study.path, slide_file)
    study = Study(study.path)
    assert [image.name for image in study.infer(images="colon.tif (ID 2)").images] == [
        "colon.tif (ID 2)"
    ]
    assert (len(study.index(0)), len(study.index(1)) > 0) == (0, True)
    files = qpcells.cells(study.path, tmp_path / "out").files
    assert [file.name for file in files] == ["colon.tif (ID 1).geojson", "colon.tif (ID 2).geojson"]
    with pytest.raises(QpcellsError, match="2 images are named"):
        qpcells.import_objects(study.path, files[1], image="colon.tif", backend="builtin")
    assert qpcells.import_objects(study.path, files[1], backend="builtin").images[
        0
    ].already_there == len(study.index(1))
