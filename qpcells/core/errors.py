"""The errors that users are meant to see."""

from collections.abc import Sequence
from typing import Any


class QpcellsError(Exception):
    """A problem that the user can fix. The message names the thing, the cause and the remedy."""


class PartlyFailedError(QpcellsError):
    """Some images or files failed, after all the others were done.

    `errors` has one message for each failure, and `result` is what the call would have returned.
    """

    def __init__(self, errors: Sequence[str], result: Any) -> None:
        super().__init__("\n".join(errors))
        self.errors, self.result = list(errors), result
