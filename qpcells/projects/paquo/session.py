"""Start and talk to the child process, so that a JVM that dies cannot take a run with it."""

import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from qpcells.core.errors import QpcellsError

START_TIMEOUT_S = 120


class JvmError(QpcellsError):
    """QuPath did not start, died, or could not do what it was asked."""


class Installation(NamedTuple):
    version: str
    folder: str


class Session:
    """Starts at once and in the background; the first question waits for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # -P keeps the script's own folder, whose name is that of the real paquo, off the path.
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        self._process = subprocess.Popen(  # noqa: S603
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    @cached_property
    def installation(self) -> Installation | None:
        """The running QuPath, or None if there is none to find. Raises if it does not start."""
        timer = threading.Timer(START_TIMEOUT_S, self._process.kill)
        timer.start()
        try:
            started = self._answer()
        finally:
            timer.cancel()
        return Installation(*started) if started else None

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: Any) -> Any:
        assert self._process.stdin
        if not self.installation:
            raise JvmError("it is no longer installed")
        with self._lock:
            with suppress(OSError):  # a dead process is reported by the missing answer
                pickle.dump((method, arguments), self._process.stdin)
                self._process.stdin.flush()
            return self._answer()

    def _answer(self) -> Any:
        assert self._process.stdout
        try:
            error, value = pickle.load(self._process.stdout)  # noqa: S301 - from our own child
        except EOFError, pickle.UnpicklingError:
            self._process.kill()
            raise JvmError(f"its Java process ended with status {self._process.wait()}") from None
        if error:
            raise JvmError(error)
        return value

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:
            pass  # leaving the block closes the pipes and waits
