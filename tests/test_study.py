import re
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from itertools import count
from urllib.parse import urlsplit

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from sklearn.metrics import cohen_kappa_score

import qpcells
from qpcells import QpcellsError
from qpcells.evaluation.counting import bins_of, joint, linear_kappa
from qpcells.study.server import make_app
from qpcells.study.store import Study as Store
from tests.test_cli import run

READERS = ["Reader A", "=<b>B</b>", "C", "D"]
CLICKS = (0, 3, 8, 15, 30, 2)


@pytest.fixture
def folder(study, tmp_path):
    """A study of six regions, five clicked and one counted."""
    study.infer()
    study.delete(slice(None))
    for number, clicks in enumerate(CLICKS):
        left, top = 130 + number % 3 * 150, 130 + number // 3 * 150
        study.draw((left, top, left + 140, top + 140), "Training", name="Count: 2" * (number == 5))
        if clicks and number < 5:
            study.click(
                [(left + 10 + 4 * n, top + 10 + 4 * n) for n in range(clicks)], "Lymphocyte"
            )
    run(
        "study",
        "new",
        study.path,
        tmp_path / "readers",
        "--reader",
        *READERS[:3],
        "--reader",
        READERS[3],
    )
    return tmp_path / "readers"


@contextmanager
def served(folder, port=0):
    command = [sys.executable, "-m", "qpcells", "study", "serve", folder, "--port", str(port)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            lines = [server.stdout.readline() for _ in range(len(READERS) + 1)][1:]
            yield server, dict(re.split(r"\s+(?=http)", line.strip()) for line in lines)
        finally:
            server.kill()


@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=2).filter(
        lambda p: len({*sum(p, ())}) > 1
    )
)
def test_kappa_is_scikit_learns(pairs):
    first, second = zip(*pairs, strict=True)
    expected = cohen_kappa_score(first, second, labels=range(7), weights="linear")
    assert linear_kappa(joint(first, second)) == pytest.approx(expected, abs=1e-9)


def test_a_study_has_references_and_an_order_for_each_reader(folder):
    store = Store(folder)
    assert sorted(region.reference for region in store.regions()) == sorted(CLICKS)
    orders = [tuple(region for region, _ in store.turns(reader)) for reader in READERS]
    assert {tuple(sorted(order)) for order in orders} == {(1, 2, 3, 4, 5, 6)}
    assert len(set(orders)) > 1
    assert len({token for token in store.tokens.values() if len(token) >= 32}) == 4


def test_with_no_labels_squares_are_drawn_and_counted_by_the_model(study, tmp_path):
    study.infer()
    made = qpcells.study_new(
        study.path, tmp_path / "s", "A", regions=5, size_um=60, count_class="epithelial"
    )
    assert [(r.reference, r.kind) for r in made.regions] == [(None, "random")] * 5
    assert sum(region.model for region in made.regions) > 10
    for options, message in (
        ({"readers": ["A", "a"]}, "a name of their own"),
        ({"readers": "Model"}, "a name of their own"),
        ({"readers": "A", "count_class": "Goblet"}, "No cell is of the class Goblet"),
        ({"readers": "A", "size_um": 2000}, "no region to draw"),
    ):
        with pytest.raises(QpcellsError, match=message):
            qpcells.study_new(study.path, tmp_path / "other", **options)
    with pytest.raises(QpcellsError, match="may hold readers' answers"):
        qpcells.study_new(study.path, tmp_path / "s", "B")
    with pytest.raises(QpcellsError, match="has answered yet"):
        qpcells.study_report(tmp_path / "s")


def test_the_browser_gets_no_name_or_result_and_only_its_own_answers(folder):
    store = Store(folder)
    client, own, other = (
        make_app(store).test_client(),
        *(f"/read/{store.tokens[r]}/" for r in ("C", "D")),
    )
    assert client.put(f"{other}answers/0/3").status_code == 204
    replies = [client.get(own + path) for path in ("", "answers", "pictures/0")]
    assert replies[1].json == [None] * 6
    sent = b"".join(reply.data + str(reply.headers).encode() for reply in replies)
    assert not any(
        word.encode() in sent
        for word in ("colon", "Training", "Reader A", store.tokens["D"], "Last-Modified")
    )
    for path in (
        "/",
        "/read/guess/",
        "/read/é/answers",
        "/read/guess/pictures/0",
        f"{own}pictures/6",
        "/static/../store.py",
        "/study.sqlite",
    ):
        assert client.get(path).status_code == 404
    assert [client.put(f"{own}answers/{path}").status_code for path in ("0/7", "6/1", "-1/1")] == [
        400,
        404,
        404,
    ]


def test_a_reader_answers_by_keyboard_and_goes_on_after_the_server_died(folder, browser):
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))

    def answer(key):
        expect(page.locator("#picture")).to_be_visible()
        page.keyboard.press(key)

    with served(folder) as (server, links):
        link = links[READERS[1]]
        assert urlsplit(link).hostname == "127.0.0.1"
        page.goto(link)
        expect(page.locator("header")).to_contain_text(f"{READERS[1]}: region 1 of 6")
        expect(page.locator("#picture")).to_be_visible()
        before = page.locator("#picture").bounding_box()
        page.keyboard.press("+")
        page.mouse.move(600, 300)
        page.mouse.down()
        page.mouse.move(650, 300)
        page.mouse.up()
        after = page.locator("#picture").bounding_box()
        assert after["width"] == pytest.approx(1.4 * before["width"], abs=1)
        assert after["x"] + after["width"] / 2 == pytest.approx(
            before["x"] + before["width"] / 2 + 50, abs=1
        )
        for number, key in enumerate("25", 1):
            answer(key)
            expect(page.locator("#progress")).to_contain_text(
                f"region {number + 1} of 6, {number} answered"
            )
        expect(page.locator("#picture")).to_be_visible()
        server.kill()
        server.wait()
        answer("1")
        expect(page.locator("#message")).to_contain_text("NOT saved")
    with served(folder, urlsplit(link).port):
        page.reload()
        expect(page.locator("#progress")).to_contain_text("region 3 of 6, 2 answered")
        page.keyboard.press("ArrowLeft")
        expect(page.locator("[aria-pressed=true]")).to_contain_text("51-200")
        for done, key in enumerate("40123", 2):
            answer(key)
            expect(page.locator("#progress")).to_contain_text(
                f"region {min(done + 1, 6)} of 6, {done} answered"
            )
        expect(page.locator("#message")).to_contain_text("All are answered")
    assert [chosen for _, chosen in Store(folder).turns(READERS[1])] == [2, 4, 0, 1, 2, 3]
    assert not problems


def test_four_readers_at_once_and_a_killed_server_lose_no_answer(folder):
    busy = threading.Barrier(len(READERS) + 1, timeout=60)

    def read(link):
        """Return the last confirmed answers, and the one that was under way."""
        confirmed, address = {}, urlsplit(link)
        with closing(HTTPConnection(address.hostname, address.port, timeout=60)) as connection:
            for number in count():
                try:
                    connection.request("PUT", f"{address.path}answers/{number % 6}/{number % 7}")
                    reply = connection.getresponse()
                    assert (reply.status, reply.read()) == (204, b"")
                except OSError, HTTPException:
                    return confirmed, {number % 6: number % 7}
                confirmed[number % 6] = number % 7
                if number == 15:
                    busy.wait()

    with served(folder) as (server, links), ThreadPoolExecutor(4) as pool:
        running = {reader: pool.submit(read, link) for reader, link in links.items()}
        busy.wait()
        Store(folder).turns("C")
        server.kill()
    for reader, future in running.items():
        confirmed, unsure = future.result()
        assert dict(enumerate(chosen for _, chosen in Store(folder).turns(reader))) in (
            confirmed,
            confirmed | unsure,
        )


def test_the_analysis_compares_every_pair(folder, browser):
    store = Store(folder)
    truth = {region.id: int(bins_of(region.reference)) for region in store.regions()}
    given_by = {
        "Reader A": truth,
        READERS[1]: {region: min(true + region % 2, 6) for region, true in truth.items()},
        "C": {1: 0, 2: 6},
    }
    for reader, chosen in given_by.items():
        for position, (region, _) in enumerate(store.turns(reader)):
            if region in chosen:
                store.answer(reader, position, chosen[region])
    assert "Among readers" in run("study", "report", folder)
    result = qpcells.study_report(folder)
    pairs = {(pair["first"], pair["second"]): pair for pair in result.figures["pairs"]}
    expected = cohen_kappa_score(
        *(list(given_by[r].values()) for r in READERS[:2]), labels=range(7), weights="linear"
    )
    assert pairs["Reader A", READERS[1]]["kappa"] == pytest.approx(expected)
    assert (
        pairs["Reader A", READERS[1]]["kappa_interval"][0]
        < expected
        < pairs["Reader A", READERS[1]]["kappa_interval"][1]
    )
    assert (pairs["Reference", "Reader A"]["kappa"], pairs["Reference", "C"]["regions"]) == (1, 2)
    assert pairs["Reference", "Reader A"]["sensitivity"][:5] == [1] * 5
    among = [pair["kappa"] for names, pair in pairs.items() if set(names) < set(READERS)]
    assert result.figures["panels"]["Among readers"]["kappa"] == pytest.approx(np.mean(among))
    assert "'=<b>B</b>" in result.table.read_text(encoding="utf-8-sig")
    page = browser.new_page()
    page.goto(result.page.as_uri())
    assert "Reader A and =<b>B</b>" in page.inner_text("body")


def test_a_study_that_is_damaged_or_newer_is_refused(folder, tmp_path):
    with closing(sqlite3.connect(folder / "study.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(QpcellsError, match="newer qpcells"):
        qpcells.study_report(folder)
    (folder / "study.sqlite").write_text("not a database" * 100)
    with pytest.raises(QpcellsError, match="restore it from a backup"):
        qpcells.study_report(folder)
    with pytest.raises(QpcellsError, match="There is no study"):
        qpcells.study_serve(tmp_path)
