"""Reading JSON in pieces must give what reading it whole gives."""

import io
import json
from collections.abc import Iterator
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qpcells.projects.exchange import json_stream

KEYS = st.sampled_from(["long", "a", 'é"\\', "😀" * 9])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4),
)
DOCUMENTS = st.lists(VALUES, max_size=5) | st.dictionaries(KEYS, VALUES)


def in_pieces(data, chunk_chars):
    with patch.object(json_stream, "_CHUNK_CHARS", chunk_chars):
        document = json_stream.load_lazily(io.BytesIO(data), lambda _, key, __: key == "long")
        if isinstance(document, Iterator):
            return list(document)
        return {k: list(v) if isinstance(v, Iterator) else v for k, v in document.items()}


def whole(data):
    document = json.loads(data)
    if isinstance(document, dict) and isinstance(long := document.get("long"), list | dict):
        earlier = {key: document[key] for key in list(document)[: list(document).index("long")]}
        return earlier | {"long": long if isinstance(long, list) else list(long.values())}
    return document


@given(
    DOCUMENTS,
    st.integers(1, 40),
    st.sampled_from([None, 2]),
    st.booleans(),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_document_in_pieces_of_any_size(document, chunk_chars, indent, escaped, encoding):
    data = (json.dumps(document, indent=indent, ensure_ascii=escaped) + "\r\n").encode(encoding)
    assert repr(in_pieces(data, chunk_chars)) == repr(whole(data))


@given(DOCUMENTS, st.integers(1, 40), st.data())
def test_a_document_that_is_cut_short_or_goes_on_is_refused(document, chunk_chars, data):
    text = json.dumps(document).encode()
    for broken in (text[: data.draw(st.integers(0, len(text) - 1))], text + b" 1"):
        with pytest.raises(ValueError, match="not valid JSON"):
            in_pieces(broken, chunk_chars)


@pytest.mark.parametrize("fault", [b'{"a" 1}', b"{1: 2}", b"[1 2]", b"1 2", b"tru", b"1,]"])
def test_a_fault_is_named_by_its_line(fault):
    with pytest.raises(ValueError, match="line 41:"):
        in_pieces(b"[" + b"1.25,\n" * 40 + fault + b", 0" * 50 + b"]", 7)


def test_only_a_piece_is_read_ahead(monkeypatch):
    monkeypatch.setattr(json_stream, "_CHUNK_CHARS", 1000)
    file = io.BytesIO(json.dumps({"long": [{"a": n} for n in range(100_000)]}).encode())
    items = json_stream.load_lazily(file, lambda *_: True)["long"]
    assert (next(items), file.tell() < 20_000) == ({"a": 0}, True)
