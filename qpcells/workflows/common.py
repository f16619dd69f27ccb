"""What the workflows share."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from qpcells.core.errors import PartlyFailedError, QpcellsError

log = logging.getLogger("qpcells")
"""Notes that a user should see are warnings here."""


def listed(value: object) -> list[Any]:
    """Accept one value where several may be given."""
    if value is None:
        return []
    if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable):
        return [value]
    return list(value)


class Failures:
    """Lets the other images go on when one fails, and raises once all are done."""

    def __init__(self, report: Callable[[str], None] = lambda _: None) -> None:
        self.messages: list[str] = []
        self._report = report

    @contextmanager
    def of(self, subject: str = "") -> Iterator[None]:
        prefix = f"{subject}: " if subject else ""
        try:
            yield
        except QpcellsError as error:
            self.messages.append(f"{prefix}{error}")
        except MemoryError:
            self.messages.append(
                f"{prefix}There is not enough memory. Close other programs and try again."
            )
        else:
            return
        self._report(self.messages[-1])

    def checked[T](self, result: T) -> T:
        if self.messages:
            raise PartlyFailedError(self.messages, result)
        return result
