"""What `verify` can find, how grave each thing is, and what to do about it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

_RESTORE = "copy the shard again from its source, or keep its whole samples with `wdspipe convert`"
_REMAKE = "mend the sample in the source and convert again; until then loaders skip it"
_LEAVE_OUT = "no task can use it; leave such samples out with `wdspipe select`"
_BOX_LAYOUT = "store centre x, centre y, width and height as fractions of the image"

_ERRORS = {
    "missing shard": "restore the file, or leave it out of the pattern or manifest",
    "read failed": "check the location and your access to it, and try again",
    "not a tar file": "name only shards; `wdspipe convert` makes them from other files",
    "sparse member": "pack the shard again without --sparse",
    "broken link": "pack the shard again with tar --hard-dereference",
    "member too large": "raise the limit if the size is meant",
    "image too large": "scale the image down, or raise the limit if the size is meant",
    "stale index": "copy the shard again, or if it was replaced on purpose, run `wdspipe index --force`",
    "wrong listing": "run `wdspipe index`, or correct the listing",
    "scattered members": "regroup the shard with `wdspipe convert`, or pack it with tar --sort=name",
    "repeated key": "give each sample a key of its own; `wdspipe convert` does",
    "dot in a name": "a key ends at the first dot, so convert the original files with `wdspipe convert`",
    "missing field": "add the member or remove the sample; loaders skip a sample that lacks one they need",
    "video too large": "cut or scale the video down, or raise the limit if the size is meant",
    **{f"unreadable {what}": _REMAKE for what in ("image", "video", "member", "pickle", "text", "json")},
    **dict.fromkeys(("bad conversation", "bad label", "bad compression"), _REMAKE),
    **dict.fromkeys(("video", "sound", "document", "unknown medium", "points"), _LEAVE_OUT),
    "unsafe pickle": "it was not run; store plain containers and arrays instead",
    "bad boxes": _BOX_LAYOUT,
    "box out of range": _BOX_LAYOUT,
    "span out of range": "store a start and an end for each box, counted in the caption's characters",
    "bad logits": "store a row of probabilities for each box; `wdspipe ground` makes them",
    "overlap": "split by content with `wdspipe convert --eval-mod`",
    "near copy": "leave such samples out of one set with `wdspipe select --against`",
    "wrong split record": "convert again, so that the shards and their split manifest agree",
}
_WARNINGS = {
    "near duplicate": "keep one of each with `wdspipe select --drop-near-duplicates`, unless the repeats are meant",
    "unchecked video": "install wdspipe with the [video] extra",
    "unchecked shards": "they are a set of their own: give `wdspipe verify` their folder",
    "missing index": "run `wdspipe index` for checksums and fast random access",
    "key in two shards": "nothing is lost, but only the first is found by its key; `wdspipe convert` renames them",
    "uneven fields": "if that is meant, Hugging Face's loader needs the card that `wdspipe convert` writes",
    "unusual members": "loaders look for `jpg`, `png`, `jpeg` or `webp`, and `txt`: rename the members",
    "ignored files": "wdspipe passes over them, but other readers may not; `wdspipe convert` leaves them out",
    "empty shard": "a sample is adjacent members named KEY.SUFFIX; `wdspipe convert` makes shards from other files",
    "empty box": "loaders discard it; remove it from the source",
    "turned picture": "boxes are taken to lie on the upright picture: check them with `wdspipe preview`",
    "transparent picture": "wdspipe puts it on white, and many readers on black; `wdspipe convert` flattens it",
    "misnamed member": "rename it, since other readers go by the suffix",
}


def is_error(problem: str) -> bool:
    return problem not in _WARNINGS


@dataclass
class Finding:
    """One fault. `key` is None where it lies in no one sample, and `count` is how often it occurs."""

    severity: str
    problem: str
    shard: str
    key: str | None
    detail: str
    remedy: str
    count: int


class Findings:
    """Keeps the first `most` findings of each problem in each shard, and counts the rest with the last of them."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._kept: dict[tuple[str, str], list[Finding]] = {}

    def add(self, shard: str, problem: str, key: str | None, detail: str, count: int = 1) -> None:
        """A problem that has no entry above is damage that a format reported."""
        kept = self._kept.setdefault((shard, problem), [])
        if len(kept) >= self.most:
            kept[-1].count += count
        elif problem in _WARNINGS:
            kept.append(Finding("warning", problem, shard, key, detail, _WARNINGS[problem], count))
        else:
            kept.append(Finding("error", problem, shard, key, detail, _ERRORS.get(problem, _RESTORE), count))

    def __iter__(self) -> Iterator[Finding]:
        return chain.from_iterable(self._kept.values())
