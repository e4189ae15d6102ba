"""The output of a `pipe:` command."""

import os
import re
import selectors
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from typing import Any

from wdspipe.errors import DeniedError, NotFoundError
from wdspipe.storage import urls
from wdspipe.storage.failures import Interrupted, RefusedError, check_open_files
from wdspipe.storage.streams import Reply

_CANNOT_RUN = (126, 127)
_ABSENT = re.compile(r"No such file|error: 404|\(404\)|NoSuchKey|No URLs matched")
_REFUSED = re.compile(r"Permission denied|error: 40[13]|\(40[13]\)|AccessDenied")
"""The words of cat, curl, aws and gsutil."""


class PipeFile:
    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._timeout = timeout

    def request(self, start: int, stop: int | None) -> Reply:
        """A command always starts from the first byte."""
        try:
            return _Process(self._url, self._timeout)
        except OSError as error:
            check_open_files(error, self._url)
            raise Interrupted(f"the command could not be started: {error.strerror}") from None


def _start(command: str, **streams: Any) -> "subprocess.Popen[bytes]":
    """A session of its own lets us end a whole shell pipeline."""
    return subprocess.Popen(command, shell=True, start_new_session=True, **streams)


class _Process(Reply):
    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._timeout = timeout
        self._owner = os.getpid()
        with ExitStack() as undo:
            self._errors = undo.enter_context(tempfile.TemporaryFile())
            self._output, write_end = os.pipe()
            undo.callback(os.close, self._output)
            try:
                self._process = _start(url.removeprefix(urls.PIPE), stdout=write_end, stderr=self._errors)
            finally:
                os.close(write_end)
            undo.callback(self._kill)
            # Workers are ended without warning. When this process goes, the watchdog's input closes.
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self._watchdog = _start(f"read line; kill -9 -{self._process.pid}", stdin=subprocess.PIPE, **quiet)
            self._undo = undo.pop_all()

    def read(self, size: int, /) -> bytes:
        with selectors.PollSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            if not selector.select(self._timeout):
                raise Interrupted(f"no output for {self._timeout:g} s")
        data = os.read(self._output, size)
        if not data:
            self._check_exit()
        return data

    def close(self) -> None:
        if self._owner == os.getpid():
            self._watchdog.kill()
            self._watchdog.communicate()
        self._undo.close()

    def _kill(self) -> None:
        if self._owner == os.getpid() and self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _check_exit(self) -> None:
        try:
            status = self._process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            raise Interrupted("the command closed its output but did not end") from None
        if status == 0:
            return
        cause = f"exit status {status}: {self._last_error_line()}".rstrip(": ")
        if status in _CANNOT_RUN:
            raise RefusedError(f"{urls.redact(self._url)}: {cause}")
        if _ABSENT.search(cause):
            raise NotFoundError(f"{urls.redact(self._url)}: {cause}")
        if _REFUSED.search(cause):
            raise DeniedError(f"{urls.redact(self._url)}: {cause}")
        raise Interrupted(cause)

    def _last_error_line(self) -> str:
        """What the command said last, less any of its arguments that we do not show ourselves."""
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 2000))
        line = urls.redact_text(self._errors.read().decode(errors="replace").strip().rpartition("\n")[2])
        shown = urls.redact(self._url)
        for word in self._url.removeprefix(urls.PIPE).replace("=", " ").split():
            if len(word := word.strip("'\"")) >= 6 and word not in shown:
                line = line.replace(word, "...")
        return line
