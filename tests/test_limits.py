"""Input past a limit in docs/formats.md is refused by a process that has little memory."""

import io
import os
import re
import struct
import subprocess
import sys
import zipfile
import zlib

import pytest
from PIL import Image

from tests.support import checksums

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limits")
CAP_BYTES = 1 << 30


def sparse(size):
    def write(path):
        path.write_text("{")
        os.truncate(path, size)

    return write


def huge_png(path):
    """Only its header says that it has 40,000 x 40,000 pixels."""
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", 40_000, 40_000) + file.getvalue()[24:29]
    path.write_bytes(
        file.getvalue()[:12] + header + zlib.crc32(header).to_bytes(4) + file.getvalue()[33:]
    )


def huge_workbook(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/sharedStrings.xml", "w") as part,
    ):
        for _ in range(51):
            part.write(b" " * 10**7)


def text(content):
    return lambda path: path.write_text(content)


def rule(when):
    return text(f'[[class]]\nname = "A"\nwhen = "{when}"')


@pytest.mark.parametrize(
    ("command", "name", "write", "cause"),
    [
        ("metadata study {}", "sheet.csv", sparse(500_000_001), "500 MB"),
        ("metadata study {}", "sheet.xlsx", huge_workbook, "500 MB"),
        ("info {}", "other.qpproj", sparse(500_000_001), "500 MB"),
        ("import study {}", "colon.geojson", sparse(50_000_000_001), "50000 MB"),
        ("import study {}", "colon.geojson", sparse(3_000_000_000), "not valid JSON"),
        ("import study {}", "colon.xml", sparse(2_000_000_001), "2000 MB"),
        ("import study {}", "colon.geojson", text("[" * 100_000 + "]" * 100_000), "(dep|nest)"),
        ("import study {}", "colon.png", huge_png, "pixels"),
        (
            "import study {}",
            "colon.xml",
            text('<!DOCTYPE a [<!ENTITY b "bbbb">]><a>&b;</a>'),
            "entit",
        ),
        ("new study {} --pixel-size 0.5", "a.png", huge_png, "pixels"),
        ("gate study --rules {}", "rules.toml", sparse(1_000_001), "1 MB"),
        ("gate study --rules {}", "rules.toml", rule("(" * 41 + "A" + ")" * 41), "(deep|nest)"),
        ("gate study --rules {}", "rules.toml", rule("A | " * 3000 + "A"), "10,000 characters"),
    ],
)
def test_it_is_refused_with_its_name_and_the_limit(study, tmp_path, command, name, write, cause):
    import resource

    write(tmp_path / name)
    before = checksums(study.folder)
    done = subprocess.run(
        [sys.executable, "-m", "qpcells", *command.format(name).split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES)),
    )
    assert done.returncode == 1
    assert re.match(f"Error: .*{name}.*{cause}", done.stderr), done.stderr
    assert checksums(study.folder) == before
