import shutil

import openpyxl
import pytest

import qpcells
from qpcells import QpcellsError

EXPECTED = [{"patient": "007", "site": "Zürich, CH"}, {"patient": "P-2"}]


@pytest.fixture
def pair(study, slide_file, tmp_path):
    qpcells.new(study.path, shutil.copy(slide_file, tmp_path / "ileum 2.tif"))
    return study


def applied(study, tmp_path, content):
    (tmp_path / "sheet.csv").write_bytes(content.encode())
    qpcells.metadata(study.path, tmp_path / "sheet.csv")
    return [image.metadata for image in study.project.images]


@pytest.mark.parametrize(
    "content",
    [
        'image,patient,site\ncolon.tif,007,"Zürich, CH"\nileum 2.tif,P-2,\n',
        "\ufeffOur cohort;;\r\n\r\n Patient ;IMAGE;Site\r\n007;Colon;Zürich, "
        "CH\r\n;;\r\nP-2;ILEUM  2.TIF\r\n",
        "image\tpatient\tsite\nD:\\scans\\colon.tif\t007\tZu\u0308rich, CH\nileum "
        "2\tP-2\t\nother.svs\tP-9\t\n",
    ],
)
def test_sheets_as_people_save_them(pair, tmp_path, content):
    assert applied(pair, tmp_path, content) == EXPECTED


def test_an_excel_sheet(pair, tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["Cohort"],
        ["Image", "Patient", "Site"],
        ["colon", "007", "Zürich, CH"],
        ["ileum 2", "P-2"],
    ):
        book.active.append(row)
    book.save(tmp_path / "sheet.xlsx")
    qpcells.metadata(pair.path, tmp_path / "sheet.xlsx")
    assert [image.metadata for image in pair.project.images] == EXPECTED


def test_other_keys_stay_and_undo_keeps_later_edits(pair, tmp_path):
    pair.rewrite(
        lambda d: d["images"][0].update(metadata={"Patient": "old", "note": "n"}, unknown=[1])
    )
    sheet = "image,patient,site\ncolon,new,A\nileum 2,P,\n"
    assert applied(pair, tmp_path, sheet) == [
        {"Patient": "new", "note": "n", "site": "A"},
        {"Patient": "P"},
    ]
    pair.rewrite(lambda d: d["images"][0]["metadata"].update(site="B"))
    pair.undo()
    assert [i.metadata for i in pair.project.images] == [
        {"Patient": "old", "note": "n", "site": "B"},
        {},
    ]
    assert pair.project.document["images"][0]["unknown"] == [1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("slide,patient\ncolon,1\n", "no row with a column named 'image'"),
        (
            "image,patient\ncolon,1\ncolon.tif,2\n",
            "line 3: the patient of 'colon.tif' is both '1' and '2'",
        ),
        ("image,site\ncolon,Zürich, CH\n", "line 2: the row has more values"),
        ("image,patient\nliver,1\n", "names no image"),
        ('image,patient\ncolon,"1\nileum 2,2\n', "not a table"),
    ],
)
def test_a_bad_sheet_changes_nothing(pair, tmp_path, content, message):
    before = pair.path.read_bytes()
    with pytest.raises(QpcellsError, match=message):
        applied(pair, tmp_path, content)
    assert pair.path.read_bytes() == before
