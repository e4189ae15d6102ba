"""The output of a `pipe:` command."""

import os
import re
import selectors
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from wdspipe.errors import DeniedError, NotFoundError
from wdspipe.storage import urls
from wdspipe.storage.failures import Interrupted, RefusedError, check_open_files
from wdspipe.storage.streams import PIECE_BYTES, Pieces, Reply, believed

_CANNOT_RUN = (126, 127)
_ABSENT = re.compile(r"No such file|error: 404|\(404\)|NoSuchKey|No URLs matched")
_REFUSED = re.compile(r"Permission denied|error: 40[13]|\(40[13]\)|AccessDenied")
"""The words of cat, curl, aws and gsutil."""


@contextmanager
def run_command(url: str, timeout: float) -> Iterator[Reply]:
    """Its output, which always starts from the first byte."""
    with ExitStack() as held:
        try:
            errors = held.enter_context(tempfile.TemporaryFile())
            process = held.enter_context(_running(url.removeprefix(urls.PIPE), stdout=subprocess.PIPE, stderr=errors))
            # Workers are ended without warning. When this process goes, the watchdog's input closes.
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            held.enter_context(_running(f"read line; kill -9 -{process.pid}", stdin=subprocess.PIPE, **quiet))
        except OSError as error:
            check_open_files(error, url)
            raise Interrupted(f"the command could not be started: {error.strerror}") from None
        yield believed(Reply(_output(process, errors, url, timeout)), url)


@contextmanager
def _running(command: str, **streams: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """A session of its own lets us end a whole shell pipeline. A fork of ours leaves it alone."""
    owner, process = os.getpid(), subprocess.Popen(command, shell=True, start_new_session=True, bufsize=0, **streams)
    try:
        yield process
    finally:
        if owner == os.getpid():
            with process, suppress(ProcessLookupError):
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


def _output(process: "subprocess.Popen[bytes]", errors: IO[bytes], url: str, timeout: float) -> Pieces:
    assert process.stdout
    with selectors.PollSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while (is_ready := selector.select(timeout)) and (piece := process.stdout.read(PIECE_BYTES)):
            yield piece
    if not is_ready:
        raise Interrupted(f"no output for {timeout:g} s")
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        raise Interrupted("the command closed its output but did not end") from None
    if status == 0:
        return
    cause = f"exit status {status}: {_last_line(errors, url)}".rstrip(": ")
    if status in _CANNOT_RUN:
        raise RefusedError(f"{urls.redact(url)}: {cause}")
    if _ABSENT.search(cause):
        raise NotFoundError(f"{urls.redact(url)}: {cause}")
    if _REFUSED.search(cause):
        raise DeniedError(f"{urls.redact(url)}: {cause}")
    raise Interrupted(cause)


def _last_line(errors: IO[bytes], url: str) -> str:
    """What the command said last, less any of its arguments that we do not show ourselves."""
    errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
    line = urls.redact_text(errors.read().decode(errors="replace").strip().rpartition("\n")[2])
    shown = urls.redact(url)
    for word in url.removeprefix(urls.PIPE).replace("=", " ").split():
        if len(word := word.strip("'\"")) >= 6 and word not in shown:
            line = line.replace(word, "...")
    return line
