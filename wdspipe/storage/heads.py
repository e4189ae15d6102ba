"""Whether an answer that calls itself a success is the file, or an error page in its place. Its first bytes tell."""

import re
from itertools import chain

from wdspipe.storage import urls
from wdspipe.storage.failures import Interrupted
from wdspipe.storage.streams import Reply

HEAD_BYTES = 256
"""Enough of a file's start to tell it from an error page."""

_TAR = rb".{148}[ 0-7]{6}[\0 0-7]{2}|\0{256}|\x1f\x8b|BZh|\xfd7zXZ|\(\xb5/\xfd"
_IMAGE = rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF|BM|II\*\0|MM\0\*|....(ftyp|jP  )|P[1-6]\s"
_BINARY = rb".*[\0-\x08\x0e-\x1f]"
_SIGNATURES = {
    r"\.(tar|t[gx]z|tbz2?|(tar|mds)\.(gz|bz2|xz|zstd?))$": _TAR,
    r"\.(parquet|parq|pq)$": rb"PAR1",
    r"\.mds$": rb".{3}\0.{3}\0",  # A count of samples, and the first one's offset.
    r"\.(index|nested)$": rb"WDSPIDX",
    r"\.selection$": rb"WDSPSEL",
    r"\.(gz|bz2|xz|zstd?)$": _TAR,
    r"\.(br|snappy)$": rb"(?!)",  # They have no signature, so only a reply with a tag or a time is believed.
    r"(manifest|index|sizes)\.json$": rb'.*(shard|\.tar)|[\s\[{]*"[ -~\s]{240}',
    r"\.json$": rb'\s*(?!\{\s*"(errors?|message|detail)"\s*:)[\[{\0\xef\xfe\xff]',
    r"\.(txt|jsonl|ya?ml|toml|[ct]sv|xml|svg|html?|md)$": rb"",
    r"": b"|".join([_TAR, _IMAGE, b"PAR1|WDSP"]),
}
"""How a file begins, by the first pattern that its name matches."""
SHARD_FILE = re.compile(r"\.(tar|t[gx]z|tbz2?|gz|bz2|xz|zstd?|br|snappy|parquet|parq|pq|mds|index|nested)$")
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html|head|body)", re.IGNORECASE)


def believed(reply: Reply, url: str) -> Reply:
    """The same reply. Raises `Interrupted` if it is from the first byte, and lacks the signature of the file's format.

    A stored file may have a damaged start, so binary bytes are believed if the reply has a tag or a time, as stored
    files have. A web page never is, nor are words in the place of a shard.
    """
    if reply.start:
        return reply
    taken = b""
    while len(taken) < HEAD_BYTES and (piece := next(reply.pieces, b"")):
        taken += piece
    head, reply = taken[:HEAD_BYTES], reply._replace(pieces=chain(filter(None, [taken]), reply.pieces))
    name = "a command's.tar" if urls.is_pipe(url) else urls.base_name(url).lower()
    if _WEB_PAGE.match(head) and not name.endswith((".htm", ".html")):
        raise Interrupted("the answer is a web page, and not the file")
    signature = next(start for kind, start in _SIGNATURES.items() if re.search(kind, name))
    if re.match(signature, head, re.DOTALL):
        return reply
    if SHARD_FILE.search(name) and not re.match(_BINARY, head, re.DOTALL):
        raise Interrupted(f"the answer is {'a text' if head else 'empty'}, and not the file")
    if not str(reply.version):
        raise Interrupted("the answer is not what such a file begins with")
    return reply
