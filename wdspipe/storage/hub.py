"""Files on the Hugging Face Hub, read over plain HTTP.

`HfFileSystem` lists them. Its own reads fetch megabytes beyond each range, and spend a call of the Hub's rate
limit on each.
"""

import os
import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]
from urllib3 import HTTPResponse

from wdspipe.errors import StorageError, UsageError
from wdspipe.storage import urls
from wdspipe.storage.failures import Interrupted
from wdspipe.storage.http import HttpFile

_LOCATION = re.compile(
    r"hf://(?:models/|(?P<kind>datasets/|spaces/|buckets/))?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)
_LOCKS = 1024
_locks: dict[tuple[int, int], threading.Lock] = {}


def _signing(pid: int, url: str) -> threading.Lock:
    """Of the threads that want ranges of one file, one asks the Hub. A fork has locks of its own."""
    return _locks.setdefault((pid, hash(url) % _LOCKS), threading.Lock())


class HubFile(HttpFile):
    """The Hub redirects to a signed address elsewhere. `signed` keeps where each file was found, while that serves."""

    def __init__(self, url: str, timeout: float, options: Mapping[str, Any], signed: dict[str, str]) -> None:
        parts = _LOCATION.fullmatch(url)
        if parts is None:
            raise UsageError(f"{urls.redact(url)} is not of the form hf://datasets/OWNER/NAME/PATH")
        if constants.HF_HUB_OFFLINE:
            raise UsageError(f"{urls.redact(url)} cannot be read while HF_HUB_OFFLINE is set")
        endpoint = str(options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        revision = "" if parts["kind"] == "buckets/" else quote(unquote(parts["revision"] or "main"), safe="") + "/"
        repository = f"{endpoint}/{parts['kind'] or ''}{parts['repository']}"
        self._address = f"{repository}/resolve/{revision}{quote(parts['path'] or '')}"
        self._signed = signed
        headers = build_hf_headers(token=options.get("token"))
        super().__init__(url, timeout, {"headers": headers}, frozenset([urls.origin(endpoint)]))

    def _get(self, headers: Mapping[str, str]) -> HTTPResponse:
        if address := self._signed.get(self._url):
            try:
                return self._follow(address, headers)
            except (StorageError, Interrupted) as error:  # The signature may have run out, or its server be down.
                with _signing(os.getpid(), self._url):
                    if self._signed.get(self._url) == address:
                        del self._signed[self._url]
                if isinstance(error, Interrupted):
                    raise
        with _signing(os.getpid(), self._url):
            if self._url not in self._signed:
                response = self._follow(self._address, headers)
                self._signed[self._url] = response.url or self._address
                return response
            address = self._signed[self._url]
        return self._follow(address, headers)

    def _send(self, address: str, headers: Mapping[str, str]) -> HTTPResponse:
        """The Hub is asked for no range, since it would sign an address for that range alone."""
        may_sign = urls.origin(address) in self._origins and "/resolve/" in address and self._url not in self._signed
        return super()._send(address, {} if may_sign else headers)
