"""A signed URL opens its file to whoever gets the shards, so signatures and passwords are taken out of a sample.

Only its words stay as they are, with any URL that they hold, since they are what a model is to learn.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from wdspipe.errors import BadSample
from wdspipe.samples.sample import Sample
from wdspipe.samples.storing import encode_fields
from wdspipe.shards.tables.roles import decoded_json
from wdspipe.storage.urls import is_store, without_signatures

_TEXT_KINDS = ("json", "txt", "url", "path")
_MAY_BE_SIGNED = re.compile(rb'/\\?/[^"\s?@]*[?@]')
_URL = re.compile(r"""\b[a-z][a-z0-9]{1,5}://[^\s"<>]*[^\s"'<>.,;)\]]""", re.IGNORECASE)
_SECRET = re.compile(r"(signature|sig|token|credential)=[^&]{16}|://[^/:]+:[^/]+@", re.IGNORECASE)
"""Within prose, `?token=YOURS` is an example, and only a long value is taken for a secret."""


def unsign_urls(members: dict[str, bytes], notes: defaultdict[str, int]) -> None:
    """Change the members in place. Those that have no such URL keep their bytes."""
    names = [name for name, data in members.items() if name.endswith(_TEXT_KINDS) and _MAY_BE_SIGNED.search(data)]
    if not names:
        return
    sample = Sample(members)
    for name in names:
        text = members[name].decode(errors="surrogateescape")
        given = decoded_json(text) if name.endswith("json") else text
        if (unsigned := _unsigned(given, sample, notes)) == given:
            continue
        notes["samples whose URLs are stored without their signatures or passwords"] = 1
        if given is text:
            members[name] = unsigned.encode(errors="surrogateescape")
        else:
            members[name] = encode_fields(unsigned) if isinstance(unsigned, dict) else json.dumps(unsigned).encode()


def _unsigned(value: Any, sample: Sample, notes: defaultdict[str, int]) -> Any:
    def changed(found: re.Match[str]) -> str:
        url = found[0]
        if not is_store(url) or not (url == value.strip() or _SECRET.search(url)) or without_signatures(url) == url:
            return url
        if any(url in text for text in _words(sample)):
            notes["samples whose words hold a signed URL, which stays (--transform can change them)"] = 1
            return url
        return str(without_signatures(url))

    if isinstance(value, dict):
        return {name: _unsigned(item, sample, notes) for name, item in value.items()}
    if isinstance(value, list):
        return [_unsigned(item, sample, notes) for item in value]
    return _URL.sub(changed, value) if isinstance(value, str) and "://" in value else value


def _words(sample: Sample) -> list[str]:
    with suppress(BadSample):
        worse = (part.get("text", "") for turn in sample.rejected or () for part in turn["content"])
        return [sample.text or "", *sample.captions, *sample.answers, *worse]
    return []
