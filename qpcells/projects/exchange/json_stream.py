"""JSON whose one long list is read an item at a time.

Python's own decoder parses each item, since it takes the bare NaN of QuPath 0.3 and 0.4.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from qpcells.projects.exchange.features import MAX_IMPORT_BYTES

_CHUNK_CHARS = 1 << 22
_TOKEN_CHARS = 16  # an error or an end this near the buffer's may only mean that a token was cut
_MARK = re.compile(r"[^ \t\n\r]")
_decode = json.JSONDecoder().raw_decode


def load_lazily(file: IO[bytes], streams: Callable[[dict[str, Any], str, str], bool]) -> Any:
    """Parse a document, but give an iterator for it if it is a list, or for one of its members.

    `streams` chooses that member, from the members before it, its key and its first character.
    The iterator gives its values, and then checks the rest of the file.
    """
    encoding = json.detect_encoding(file.read(4))  # as `json.loads` does
    file.seek(0)
    text = _Text(codecs.getreader(encoding)(file))
    if text.mark() == "[":
        return _values(text, iter(()))
    document: dict[str, Any] = {}
    for key in (keys := text.members()):
        if text.mark() in ("[", "{") and streams(document, key, text.mark()):
            return document | {key: _values(text, keys)}
        document[key] = text.value()
    text.take("")
    return document


def _values(text: _Text, later_keys: Iterator[str]) -> Iterator[Any]:
    for _ in text.members():
        yield text.value()
    for _ in later_keys:
        text.value()
    text.take("")


class _Text:
    def __init__(self, file: codecs.StreamReader) -> None:
        self._file, self._buffer, self._at, self._lines_dropped = file, "", 0, 0

    def _read_more(self) -> bool:
        unread = len(self._buffer) - self._at
        if unread > MAX_IMPORT_BYTES:
            raise ValueError(f"one of its objects is over {MAX_IMPORT_BYTES // 10**6} MB")
        if more := self._file.read(max(_CHUNK_CHARS, unread)):
            self._lines_dropped += self._buffer.count("\n", 0, self._at)
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _invalid(self, cause: str, at: int) -> ValueError:
        line = self._lines_dropped + self._buffer.count("\n", 0, at) + 1
        return ValueError(f"it is not valid JSON (line {line}: {cause})")

    def mark(self) -> str:
        """Move on to the next character that is not blank, and return it; nothing at the end."""
        while not (found := _MARK.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, *allowed: str) -> str:
        if (mark := self.mark()) not in allowed:
            wanted = " or ".join(f"'{m}'" if m else "the end" for m in allowed)
            raise self._invalid(f"Expecting {wanted}", self._at)
        self._at += 1
        return mark

    def value(self) -> Any:
        self.mark()
        while True:
            sure = len(self._buffer) - _TOKEN_CHARS
            try:
                value, end = _decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos > sure or error.msg.startswith("Unterminated")
                if not (cut and self._read_more()):
                    raise self._invalid(error.msg, error.pos) from None
            else:
                if end <= sure or not self._read_more():
                    self._at = end
                    return value

    def members(self) -> Iterator[str]:
        """Stop before each value of a list or an object, giving its key. The caller reads it."""
        closing = "]" if self.take("[", "{") == "[" else "}"
        if self.mark() == closing:
            self.take(closing)
            return
        while True:
            key = ""
            if closing == "}":
                if self.mark() != '"':
                    self.take('"')
                key = self.value()
                self.take(":")
            yield key
            if self.take(",", closing) == closing:
                return
