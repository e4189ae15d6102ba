"""What a location string means, and how to show one without its secrets.

A location is an absolute local path, a URL, or `pipe:` and a shell command.
"""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

PIPE = "pipe:"

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_AZURE_CONTAINER = r"(?:(?<=abfs://)|(?<=abfss://)|(?<=az://)|(?<=wasbs://))[\w$-]+@[^@/\s]*(?:/|$)"
_CREDENTIALS = re.compile(rf"(?<=://)(?!{_AZURE_CONTAINER})(?:[^/\s]*|[^/\s:\[]*:(?!\d+/)[^@\s]*)@")
_QUERY = re.compile(r"\?[^\s'\"]+")
_SIGNING_QUERY = re.compile(r"\?(?:[^\s'\"]*&)?[\w-]*(?:signature|sig|token|credential)=[^\s'\"]*", re.IGNORECASE)
_NAMED_QUERY = re.compile(r"\?[\w.-]+=")
_SHARD_WORD = re.compile(r"[^\s'\"=|<]+\.(?:tar|tgz|parquet)(?:\.\w+)?(?![^\s'\"])")


def is_pipe(url: str) -> bool:
    return url.startswith(PIPE)


def is_local(url: str) -> bool:
    return url[:1] == "/"


def is_store(url: str) -> bool:
    """Whether a manifest, list or selection may point there. Other schemes of fsspec's can reach local files."""
    return scheme(url) in ("http", "https", "s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hdfs", "hf")


def is_http(url: str) -> bool:
    return scheme(url) in ("http", "https")


def scheme(url: str) -> str:
    match = _SCHEME.match(url)
    return match[1].lower() if match else ""


@lru_cache(maxsize=1024)  # Every request asks several times.
def origin(url: str) -> str:
    """The scheme, host and port: what a location shares with all others on its server, or in its bucket."""
    return PIPE if is_pipe(url) else "/".join(redact(url).split("/")[:3]).lower()


def normalize(text: str) -> str:
    """Make a local path absolute, and leave URLs and commands as they are."""
    text = text.removeprefix("file://")
    return text if is_pipe(text) or scheme(text) else os.path.abspath(os.path.expanduser(text))


def _split_query(url: str) -> tuple[str, str]:
    """Outside HTTP a bare question mark is a glob."""
    if "?" not in url or not (is_http(url) or (scheme(url) and _NAMED_QUERY.search(url))):
        return url, ""
    path, mark, query = url.partition("?")
    return path, mark + query


def has_query(url: str) -> bool:
    return bool(_split_query(url)[1])


def has_credentials(url: str) -> bool:
    return "@" in url and _CREDENTIALS.sub("", url, count=1) != url


def parent(url: str) -> str:
    path, query = _split_query(url)
    return (path.rpartition("/")[0] or "/") + query


def join(folder: str, name: str) -> str:
    """The location of `name` in `folder`. A query stays on, since it may be a token for the whole folder."""
    path, query = _split_query(folder) if "?" in folder else (folder, "")
    return f"{path.rstrip('/')}/{name}{query}"


def base_name(url: str) -> str:
    """The file's name, which stays the same when the data moves."""
    if url[:1] == "/":
        return url.rstrip("/").rpartition("/")[2]
    name = redact(url).rstrip("/").rpartition("/")[2]
    return name.rpartition(" ... ")[2] if is_pipe(url) else name


def redact(url: str) -> str:
    """The location as logs and states may hold it: no password, no query, no command arguments."""
    if is_local(url):
        return url
    if not is_pipe(url):
        return _split_query(_CREDENTIALS.sub("", url, count=1))[0]
    command = redact_text(url.removeprefix(PIPE))
    program = next((word for word in command.split() if re.fullmatch(r"[\w./-]+", word)), "")
    if "=" in command.partition(program or " ")[0]:
        program = ""  # It may be part of a quoted VARIABLE=value.
    return " ... ".join([PIPE + program, *_SHARD_WORD.findall(command)[-1:]])


def redact_text(text: str) -> str:
    """Remove credentials and queries from any URLs in another library's message."""
    return _QUERY.sub("", _CREDENTIALS.sub("", text))


def without_signatures(value: Any) -> Any:
    """Text, or the texts within JSON data, with no credentials in its URLs, and no query that signs one."""
    if isinstance(value, dict):
        return {name: without_signatures(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_signatures(item) for item in value]
    if not isinstance(value, str) or "://" not in value:
        return value
    return _SIGNING_QUERY.sub("", _CREDENTIALS.sub("", value))


def without_values(text: str, options: object) -> str:
    """Remove from another library's message any text that we were given in `options`."""
    if isinstance(options, str):
        return text.replace(options.strip(), "...") if len(options.strip()) >= 6 else text
    if isinstance(options, Mapping | list | tuple):
        for value in options.values() if isinstance(options, Mapping) else options:
            text = without_values(text, value)
    return text
