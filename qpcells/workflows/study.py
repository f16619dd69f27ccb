"""`qpcells study`: the observer study of Swiderska-Chadaj et al."""

import csv
import io
import ipaddress
import shutil
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from PIL import Image

from qpcells.analysis.scores import is_lymphocyte
from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, explained_write, write_whole
from qpcells.core.images import ImageEntry, PixelSize
from qpcells.core.tables import as_text, column_name
from qpcells.datasets.vocabulary import among
from qpcells.evaluation.counting import BINS
from qpcells.inference.choosing import choose_pixel_size
from qpcells.projects.backends import BackendChoice
from qpcells.projects.project import PathLike, Project
from qpcells.reports.pages import write_study
from qpcells.study import agreement, store
from qpcells.study.store import Region, Study
from qpcells.workflows.common import listed, log
from qpcells.workflows.opening import open_image
from qpcells.workflows.study_regions import Drawn, picture_of, study_regions

FORMAT_VERSION = 1
_MOST_REGIONS, _MOST_READERS = 5000, 200


@dataclass(frozen=True)
class NewStudy:
    folder: Path
    readers: list[str]
    regions: list[Region]


@dataclass(frozen=True)
class StudyReport:
    figures: dict[str, Any]
    page: Path
    json: Path
    table: Path


def study_new(
    project: PathLike,
    study: PathLike,
    readers: str | Iterable[str],
    *,
    regions: int = 50,
    count_class: str | None = None,
    size_um: float | None = None,
    seed: int = 0,
    images: str | Iterable[str] | None = None,
    slides: PathLike | Iterable[PathLike] | None = None,
    pixel_size_um: float | None = None,
) -> NewStudy:
    """Make a study's folder, which then needs neither the project nor its slides.

    It draws from the fully labelled regions. With none, or with `size_um`, it draws squares.
    """
    opened, folder, names = (
        Project(project),
        Path(study).expanduser().absolute(),
        [str(n).strip() for n in listed(readers)],
    )
    taken = {"", agreement.REFERENCE.casefold(), agreement.MODEL.casefold()}
    if not 0 < len(names) == len({name.casefold() for name in names} - taken) <= _MOST_READERS:
        raise QpcellsError(
            f"Give --reader for each of up to {_MOST_READERS} readers, each with a name of their "
            "own other than Reference and Model."
        )
    if not (
        0 < regions <= _MOST_REGIONS
        and 20 <= (200 if size_um is None else size_um) <= 4000
        and seed >= 0
    ):
        raise QpcellsError(
            f"--regions goes from 1 to {_MOST_REGIONS:,}, --size from 20 to 4,000 µm, and --seed "
            "from 0."
        )
    if exists(folder) and (folder.is_file() or any(folder.iterdir())):
        raise QpcellsError(
            f"{folder} is not empty, and may hold readers' answers. Give the study a new name."
        )
    given, rng = (
        None if pixel_size_um is None else PixelSize.given(pixel_size_um),
        np.random.default_rng(seed),
    )
    wanted, seen_classes = among([count_class]) if count_class else is_lymphocyte, set()

    def counted(name: str) -> bool:
        seen_classes.add(name)
        return wanted(name)

    partial = folder.with_name(f".{folder.name}-{uuid.uuid4().hex[:8]}")
    with (
        BackendChoice("auto", log.warning) as choice,
        ExitStack() as resources,
        explained_write(folder),
    ):
        finder, labelled, squares = (
            opened.finder(listed(slides)),
            list[Drawn](),
            list[tuple[float, Drawn]](),
        )
        for image in opened.select(listed(images)):
            with _about(opened, image):
                if not (seen := image.description):
                    with open_image(image, finder, choice) as slide:
                        seen = slide.description
                own = study_regions(
                    opened, image, seen, given, counted, size_um or 200, regions, rng
                )
                labelled, squares = labelled + own[0], squares + own[1]
        if (classes := sorted(seen_classes - {""})) and not any(map(wanted, classes)):
            raise QpcellsError(
                f"No cell is of the class {count_class or 'Lymphocyte'}. Pass --class with one "
                f"of: {', '.join(classes)}."
            )
        pool = [labelled[at] for at in rng.permutation(len(labelled)).tolist()]
        chosen = (
            pool
            if pool and size_um is None
            else [d for _, d in sorted(squares, key=lambda s: s[0])]
        )[:regions]
        if not chosen:
            raise QpcellsError(
                f"{opened.path} has no region to draw from. Draw some in QuPath, or give a "
                "smaller --size."
            )
        (partial / store.PICTURES).mkdir(parents=True)
        resources.callback(shutil.rmtree, partial, ignore_errors=True)
        rows: list[Region] = []
        for _, group in groupby(sorted(chosen, key=lambda d: d.image.id), lambda d: d.image.id):
            image = (drawn := list(group))[0].image
            patient = {column_name(k): v for k, v in image.metadata.items()}.get(
                "patient"
            ) or image.name
            with _about(opened, image), open_image(image, finder, choice) as slide:
                slide.use_pixel_size(choose_pixel_size(image, slide.description, given)[0])
                for d in drawn:
                    rows.append(
                        Region(
                            len(rows) + 1,
                            opened.label(image),
                            d.annotation.label,
                            patient,
                            d.kind,
                            d.area_mm2,
                            d.reference,
                            d.model,
                        )
                    )
                    Image.fromarray(picture_of(slide, d.annotation)).save(
                        store.picture_path(partial, len(rows)), quality=92, subsampling=0
                    )
        what = f"{count_class} cells" if count_class else "lymphocytes"
        store.create(partial, f"How many {what} lie inside the green outline?", names, rows)
        if exists(folder):
            folder.rmdir()
        partial.rename(folder)
    return NewStudy(folder, names, rows)


@contextmanager
def _about(project: Project, image: ImageEntry) -> Iterator[None]:
    try:
        yield
    except QpcellsError as error:
        raise QpcellsError(f"{project.label(image)}: {error}") from error


def study_serve(
    study: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8642,
    announce: Callable[[dict[str, str]], None] = print,
) -> None:
    """Serve the readers' page until interrupted. `announce` gets each reader's link."""
    import waitress

    from qpcells.study.server import make_app

    opened = Study(Path(study).expanduser().absolute())
    try:
        listening = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise QpcellsError(
            f"Cannot listen on {host}, port {port}: {error}. Pass another --port or --host."
        ) from error
    address, port = listening.getsockname()[:2]
    if not ipaddress.ip_address(address).is_loopback:
        log.warning(
            "Others on the network can reach the study, and nothing is encrypted. An SSH tunnel "
            "to the default host is safer."
        )
    name = (
        socket.getfqdn()
        if ipaddress.ip_address(address).is_unspecified
        else f"[{host}]"
        if ":" in host
        else host
    )
    server = waitress.create_server(
        make_app(opened), sockets=[listening], threads=8, max_request_body_size=1000
    )
    announce(
        {reader: f"http://{name}:{port}/read/{token}/" for reader, token in opened.tokens.items()}
    )
    server.run()


def study_report(study: PathLike) -> StudyReport:
    """Write the agreement as a page and as JSON, and every answer as a CSV, into the study."""
    opened = Study(Path(study).expanduser().absolute())
    figures = {
        "format_version": FORMAT_VERSION,
        "name": opened.folder.name,
        **agreement.analyse(opened),
    }
    if not any(figures["answered"].values()):
        raise QpcellsError(
            f"No reader of {opened.folder} has answered yet. `qpcells study serve` prints their "
            "links."
        )
    result = StudyReport(
        figures, *(opened.folder / name for name in ("report.html", "report.json", "answers.csv"))
    )
    regions, text = opened.regions(), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["region", "image", "place", "kind", "area_mm2", "reader", "bin", "cells"])
    for rater, bins in agreement.bins_by_rater(opened, regions).items():
        # A spreadsheet would read 1-5 as a date.
        writer.writerows(
            [
                r.id,
                as_text(r.image),
                as_text(r.place),
                r.kind,
                f"{r.area_mm2:.6g}",
                as_text(rater),
                b,
                BINS[b].replace("-", " to "),
            ]
            for r, b in zip(regions, bins.tolist(), strict=True)
            if b != agreement.MISSING
        )
    write_whole(result.table, text.getvalue().encode("utf-8-sig"))
    write_whole(
        result.json, orjson.dumps(figures, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY)
    )
    write_study(result.page, figures)
    return result
