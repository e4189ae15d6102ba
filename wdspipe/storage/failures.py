"""What a store's failure means: trouble that may pass, a refusal, or a name with nothing behind it."""

import errno
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from wdspipe.errors import DeniedError, NotFoundError, OutageError, StorageError, UsageError, WdspipeError
from wdspipe.storage import urls

_NO_FILE_ERRORS = (errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ESPIPE)
"""The name is not that of a plain file. Any other error may be a mount's, each kind of which has its own."""
_PASSING_STATUSES = (408, 421, 425, 429)
_LASTING_STATUSES = (501, 505)
_PASSING_TYPES = set(
    "ConnectionError TimeoutError Timeout IncompleteRead IncompleteReadError ChunkedEncodingError ProtocolError "
    "TransportError ClientConnectionError ClientPayloadError HTTPClientError".split()
)
"""Of Python, requests, urllib3, httpx, aiohttp and botocore. They go by name, so that no client is imported."""
_DENIED_TYPES = set(
    "NoCredentialsError PartialCredentialsError DefaultCredentialsError "
    "ClientAuthenticationError GatedRepoError".split()
)
"""Of botocore, Google's and Azure's clients, and the Hub."""
_REMEDIES = {
    "hf": "run `hf auth login` or set HF_TOKEN, with an account that has access and has accepted any terms",
    "http": "renew its signature, or give credentials in Storage(options={'headers': ...})",
    "https": "renew its signature, or give credentials in Storage(options={'headers': ...})",
}


class Interrupted(Exception):
    """A failure that may pass: a dropped connection, a time-out, a busy server, an error page.

    Attributes:
        wait: the seconds that the store asked for. It is 0 for throttling that names none, and else None.
    """

    def __init__(self, cause: str, *, wait: float | None = None) -> None:
        super().__init__(cause)
        self.wait = wait


class RefusedError(StorageError):
    """A request that the store will not serve, for another cause than credentials."""


class Unavailable(OutageError):
    """A file that should be there and cannot be had. Who reads a shard waits for it, and passes on the `advice`."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause)
        self.advice = advice


class LockedOut(OutageError, DeniedError):
    """A file that stayed refused for as long as it was waited for."""


def local_error(error: OSError, path: str) -> StorageError:
    """The meaning of a failure on this machine, at opening or in mid-read."""
    check_open_files(error, path)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(f"{path} does not exist")
    if isinstance(error, PermissionError):
        return DeniedError(f"{path}: {error.strerror}")
    return (StorageError if error.errno in _NO_FILE_ERRORS else Unavailable)(f"{path}: {error.strerror}")


def from_status(status: int, answer: str, headers: Mapping[str, str], url: str) -> Exception:
    """The meaning of an HTTP status that is no success. `answer` is the store's own words."""
    if status in _PASSING_STATUSES or (status >= 500 and status not in _LASTING_STATUSES):
        return Interrupted(answer, wait=_asked_wait({name.lower(): value for name, value in headers.items()}, status))
    if status in (401, 403, 407):
        return _denied(url, answer)
    return (NotFoundError if status in (404, 410) else RefusedError)(f"{urls.redact(url)}: {answer}")


def _denied(url: str, answer: str) -> DeniedError:
    remedy = _REMEDIES.get(urls.scheme(url), "check the credentials, which Storage(options=...) can give")
    return DeniedError(f"{urls.redact(url)}: {answer.rstrip('.')}; {remedy}")


def translate(error: Exception, url: str, options: Mapping[str, Any] | None = None) -> Exception | None:
    """An exception of a store's client as one of ours, or None if nothing shows that it came from a store."""
    if isinstance(error, WdspipeError | Interrupted):
        return error
    check_open_files(error, url)
    answer = shown(f"{type(error).__name__}: {error}", options)
    types = _type_names(error)
    status, headers = next(filter(None, map(_status_of, _causes(error))), (None, {}))
    if types & _DENIED_TYPES or isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return _denied(url, answer)  # The last is how gcsfs says 403.
    if "RepositoryNotFoundError" in types and status != 404:  # The Hub hides a private repository.
        return _denied(url, "there is no such repository, or it is private")
    if isinstance(error, ValueError) and str(error).startswith("Bad Request"):
        return RefusedError(f"{urls.redact(url)}: {answer}")
    if is_untrusted(error):
        return UsageError(f"{urls.redact(url)}: {shown(innermost(error), options)}")
    if status is not None and status != 404 and "RequestTimeout" not in innermost(error):  # S3 calls that a 400.
        return from_status(status, answer, headers, url)
    if isinstance(error, FileNotFoundError) or status == 404:
        return NotFoundError(f"{urls.redact(url)} does not exist")
    return Interrupted(answer) if status is not None or types & _PASSING_TYPES else None


def check_open_files(error: BaseException, url: str) -> None:
    """Running out of descriptors is neither the store's fault nor the data's."""
    if any(getattr(cause, "errno", None) in (errno.EMFILE, errno.ENFILE) for cause in _causes(error)):
        raise UsageError(f"too many files are open to open {urls.redact(url)}: raise `ulimit -n`") from None


def is_untrusted(error: BaseException) -> bool:
    """Whether a server's certificate failed its check, which no waiting mends."""
    return "SSLCertVerificationError" in _type_names(error)


def shown(text: str, options: Mapping[str, Any] | None) -> str:
    """Another library's message on one line, without our secrets."""
    return " ".join(urls.redact_text(urls.without_values(text, options)).split())[:400]


def innermost(error: BaseException) -> str:
    *_, cause = _causes(error)
    return str(cause) or type(cause).__name__


def _type_names(error: BaseException) -> set[str]:
    """Of the error and its causes, with their base classes."""
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _causes(error: BaseException) -> Iterator[BaseException]:
    cause: BaseException | None = error
    for _ in range(20):  # A chain can be a circle.
        if cause is None:
            return
        yield cause
        cause = cause.__cause__ or cause.__context__


def _status_of(error: BaseException) -> tuple[int, Mapping[str, str]] | None:
    """The HTTP status and headers, where botocore, requests, httpx, aiohttp, Azure's client and gcsfs keep them."""
    if type(error).__module__ == "aiohttp.http_exceptions":
        return None  # aiohttp gives the code 400 to a reply that was cut.
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        facts = response.get("ResponseMetadata", {})
        status, headers = facts.get("HTTPStatusCode"), facts.get("HTTPHeaders")
    else:
        holder = error if response is None else response
        status = next(filter(None, (getattr(holder, name, None) for name in ("status_code", "status", "code"))), None)
        headers = getattr(holder, "headers", None)
    return (status, headers or {}) if isinstance(status, int) and 400 <= status < 600 else None


def _asked_wait(headers: Mapping[str, str], status: int) -> float | None:
    """From `Retry-After` as seconds or a date, or from the `RateLimit` that the Hugging Face Hub sends."""
    from urllib3 import Retry, exceptions  # Local commands start sooner without it.

    with suppress(exceptions.InvalidHeader):
        return Retry().parse_retry_after(headers.get("retry-after", ""))
    if status != 429:
        return None
    window = re.search(r"\bt=(\d+)", headers.get("ratelimit", ""))
    return float(window[1]) if window else 0
