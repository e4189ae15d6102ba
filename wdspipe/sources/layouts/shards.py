"""Existing shards, such as WebDataset's or img2dataset's, packed or not. Their members stay as they are."""

import logging
import os
import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, islice
from pathlib import Path

from wdspipe.errors import BadSample, StorageError, UsageError
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS
from wdspipe.samples.members import json_of, members
from wdspipe.samples.sample import Sample
from wdspipe.shards.class_folders import is_image_name, walk_files
from wdspipe.shards.finding.locate import TAR_NAME, locate
from wdspipe.shards.manifest import HIDDEN, is_our_folder
from wdspipe.shards.members import IMAGE_SUFFIXES, is_video_name, video_described_by
from wdspipe.shards.reading import scan_losslessly
from wdspipe.shards.selection import is_selection
from wdspipe.shards.shard import Damage, RawSample, Shard
from wdspipe.shards.tar.grouping import SCATTERED, split_name
from wdspipe.shards.tar.shard import TarShard
from wdspipe.shards.tar.survey import suffixes_by_key
from wdspipe.sources.annotated.yolo import Yolo
from wdspipe.sources.base import Record, Rejected, content_digest, digest_of
from wdspipe.sources.image_paths import file_size, read_file
from wdspipe.sources.layout import Layout, parsed, parsed_rows, without
from wdspipe.sources.parsing.json_files import TableRows, leading_rows, sound_rows
from wdspipe.storage import urls

logger = logging.getLogger("wdspipe")

_LISTS = ("manifest.json", "index.json", "sizes.json", "_SUCCESS")

IMAGE = "image"
"""Stands for a sample's image, whatever its suffix, and for `0.jpg`, `1.jpg`, ..., however many."""
OPTIONAL = frozenset({"json", BOXES, SPANS, LOGITS})
"""Members that a sound sample may lack although the others have them."""

_NUMBERED = re.compile(rf"\d+\.({'|'.join(IMAGE_SUFFIXES)})")
_DOT = "all that follows the first dot of a name is its suffix, so unpack the tar and convert the folder"
_ANNOTATIONS = {"txt", "xml", "json", "csv", "jsonl"}
_MARKER = f"{HIDDEN}/extracted"
_OWN_MEMBERS = (".boxes.pyd", ".spans.pyd", ".logits.pyd", ".data.pyd", ".cls")
"""Only shards have these, so they tell the layout without the marker."""
_CHOICES = ("caption_column", "box_column", "label_column", "box_format")
"""With one of these, the user wants the files read as a folder of images."""
_SURVEYED_SAMPLES = 200
_MOST_SURVEYED_MEMBERS = 1_000_000


class Stored(Layout):
    """A set of shards, local or remote, that is read through `wdspipe.shards`: tars, parquet or MDS."""

    remote = True

    @cached_property
    def shards(self) -> list[Shard]:
        return locate(self.location, self.options.storage)

    def stored_urls(self) -> list[str]:
        return [shard.url for shard in self.shards]

    def files(self) -> list[Path]:
        paths = [Path(url) for url in self.stored_urls() if urls.is_local(url)]
        return paths + [folder / name for folder in {path.parent for path in paths} for name in _LISTS]

    def count(self) -> int | None:
        counts = [shard.count for shard in self.shards if shard.count is not None]
        return sum(counts) if len(counts) == len(self.shards) else None

    def fingerprint(self) -> str:
        """Names and sizes. Content is compared as it is read."""
        selection = [content_digest(self.path)] if is_selection(str(self.path), self.options.storage) else []
        sizes = (f"{shard.name} {file_size(shard.url) if os.path.isfile(shard.url) else ''}" for shard in self.shards)
        return digest_of([*sizes, *selection])


def stored_samples(shard: Shard) -> TableRows:
    """Each sample with its place, and a rejection for each that damage has cost."""
    for position, entry in scan_losslessly(shard):
        if not isinstance(entry, Damage):
            yield f"{shard.name}, sample {position + 1}", entry
        elif entry.samples:
            detail = ": ".join(filter(None, (entry.key, entry.detail)))
            for lost in range(entry.samples):
                yield Rejected(f"{shard.name}, sample {position + lost + 1}", entry.reason, detail)
        elif entry.reason != SCATTERED:
            logger.warning("%s", entry)


class Shards(Stored):
    name = "shards"
    reads = frozenset({"members"})

    def fits(self) -> bool:
        if (path := self.path).is_dir():
            names = [name for name in os.listdir(path) if name[0] != "."]
            tars = sum(bool(TAR_NAME.search(name)) for name in names)
            return tars >= max(sum(map(is_image_name, names)), 1)  # Photos may lie beside their own backup.
        if is_selection(str(path), self.options.storage):
            return True
        with path.open("rb") as file:
            head = file.read(1 << 12)
        is_list = path.suffix == ".json" and bool(re.search(rb'"shardlist"|"wids[-_]', head))
        return bool(TAR_NAME.search(path.name)) or head[257:262] == b"ustar" or is_list or path.name == "sizes.json"

    def check_guess(self, layout_of: Callable[[Path], str | None]) -> None:
        """A tar may be a packed folder in some other layout, whose annotations are no members of its images."""
        if self.options.members or not self.path.is_file() or not isinstance(self.shards[0].whole, TarShard):
            return
        samples = [kinds_of(tuple(names)) for names in self._survey]
        apart = {kind for kinds in samples if IMAGE not in kinds for kind in kinds} & _ANNOTATIONS
        bare = [kinds == {IMAGE} for kinds in samples if IMAGE in kinds]
        texts = [sample.get("txt") for sample in leading_rows(stored_samples(self.shards[0]), 5)]
        labels = sum(Yolo.is_label(text.decode(errors="replace")) for text in texts if isinstance(text, bytes))
        if bare and all(bare) and (len(bare) < len(samples) - 1 or apart - {"txt", "json"}) and apart:
            why = f"its .{min(apart)} files lie apart from its images"
        elif 2 * labels > len(texts):
            why = "its .txt files are YOLO labels"
        else:
            return
        raise UsageError(f"{self.path} seems to be no shard, since {why}: unpack it, or pass --format shards")

    def image_format(self) -> str:
        """A tar of tars, such as ImageNet's, holds images in other formats than their names say."""
        return "keep" if isinstance(self.shards[0].whole, TarShard) else "jpg"

    def records(self) -> Iterator[Record | Rejected]:
        _ = self._chosen  # It may refuse the source, and may begin a command.
        is_selected = is_selection(str(self.path) if self.path.is_file() else self.location, self.options.storage)
        wrote = cache(partial(is_our_folder, storage=self.options.storage))
        for shard in self.shards:
            entries = self._begun.pop(shard, None) or stored_samples(shard)
            # In other programs' tars, a difference between samples is a loss.
            is_ours = wrote(urls.parent(shard.whole.url))
            if not (is_ours or is_selected or shard.joined):
                entries = _regrouped(entries, self._awaited)
            required = self._usual - OPTIONAL if self._chosen or not is_ours else frozenset()
            yield from parsed_rows(entries, partial(self._record, required, bool(shard.joined)))

    def _record(self, required: frozenset[str], is_joined: bool, sample: RawSample) -> Iterator[Record]:
        key, notes = sample["__key__"], {}
        kinds = kinds_of(tuple(sample))
        if not (required <= kinds or (not self._chosen and stands_alone(sample))):
            hint = f": {_DOT}" if any("." in kind for kind in kinds - self._usual - OPTIONAL) else ""
            raise BadSample("missing members", f"{key} has no {' or '.join(sorted(required - kinds))}{hint}")
        kept = members(_with_joined_columns(sample) if is_joined else sample)
        for name in list(kept) if self._chosen else ():
            if not (name in self._chosen or kinds_of((name,)) <= self._chosen):
                notes[f"{name} members left out (see --members)"] = 1
                del kept[name]
        suffix = image_suffix(kept)
        image = kept.pop(suffix) if suffix else None
        yield Record(key=key, image=image, suffix=suffix, members=kept, info=None, notes=notes)

    @cached_property
    def _seen(self) -> Counter[str]:
        """How many of the first samples have each kind of member."""
        return Counter(kind for names in self._survey for kind in kinds_of(tuple(names)))

    @cached_property
    def _chosen(self) -> frozenset[str]:
        """The members that `--members` names, if it is given."""
        names = [name.lower() for name in self.options.members]
        seen = {*self._seen, *(name for names in self._survey for name in names)}
        chosen = frozenset(IMAGE if name in IMAGE_SUFFIXES else name for name in names)
        if absent := chosen - seen:
            raise UsageError(f"the first samples have no {min(absent)}, only {', '.join(sorted(self._seen))}")
        return chosen

    @cached_property
    def _usual(self) -> frozenset[str]:
        """The kinds of member that a sample of another program's tars is expected to have."""
        if self._chosen:
            return kinds_of(tuple(self._chosen))
        usual = usual_members(self._seen, len(self._survey))
        if self._seen and not usual:
            has_dot = any("." in kind for kind in self._seen)
            remedy = _DOT if has_dot else "convert the shards apart, or choose with --members"
            held = ", ".join(sorted(self._seen)[:8])
            raise UsageError(f"most samples have no member in common (they hold {held}): {remedy}")
        return usual

    @cached_property
    def _awaited(self) -> frozenset[str] | None:
        """A sample is whole once it has these. Where the number of images varies, only its tar's end tells."""
        numbered = {frozenset(filter(_NUMBERED.fullmatch, names)) for names in self._survey}
        return None if len(numbered) > 1 else self._usual.union(self._seen.keys() & {*OPTIONAL, "txt"}, *numbered)

    @cached_property
    def _begun(self) -> dict[Shard, TableRows]:
        return {}

    @cached_property
    def _survey(self) -> list[list[str]]:
        """The suffixes of the first samples. A tar is looked through to its end, since its members may be scattered."""
        found: list[list[str]] = []
        for shard in self.shards:
            if isinstance(shard, TarShard) and not urls.is_pipe(shard.url):
                found += suffixes_by_key(shard, _MOST_SURVEYED_MEMBERS)
            else:
                leading = list(islice(entries := stored_samples(shard), _SURVEYED_SAMPLES))
                if urls.is_pipe(shard.url):  # A command is run only once.
                    self._begun[shard] = chain(leading, entries)
                by_key: dict[str, list[str]] = {}
                for sample in sound_rows(iter(leading)):
                    by_key.setdefault(sample["__key__"], []).extend(name for name in sample if name[:2] != "__")
                found += by_key.values()
                if by_key:
                    break
            if len(found) >= _SURVEYED_SAMPLES:
                break
        return found


def _with_joined_columns(joined: RawSample) -> RawSample:
    """A selection's sample with the joined columns in its `json` alone, where they cannot change what it means."""
    sample = Sample(joined).for_storing()
    with suppress(BadSample, TypeError):
        return without(sample, *set(json_of(joined)).difference(IMAGE_SUFFIXES, OPTIONAL, ["txt", "cls"]))
    return sample


def stands_alone(stored: RawSample) -> bool:
    """Whether a sample is whole without what most others have, as a conversation of text alone is."""
    sample = Sample(stored)
    return sample.stands_alone and not sample.problems


def usual_members(counts: Counter[str], samples: int) -> frozenset[str]:
    """Those that at least half of the samples have."""
    return frozenset(kind for kind, count in counts.items() if 2 * count >= samples)


def image_suffix(names: Iterable[str]) -> str | None:
    return next((suffix for suffix in IMAGE_SUFFIXES if suffix in names), None)


@lru_cache(maxsize=1024)
def kinds_of(names: tuple[str, ...]) -> frozenset[str]:
    """A sample's suffixes, with `IMAGE` for those of its images."""
    return frozenset(
        IMAGE if name in IMAGE_SUFFIXES or _NUMBERED.fullmatch(name) else name for name in names if name[:2] != "__"
    )


def _clash(a: RawSample, b: RawSample) -> bool:
    return bool(members(a).keys() & members(b).keys() or (image_suffix(a) and image_suffix(b)))


def _regrouped(entries: TableRows, awaited: frozenset[str] | None) -> TableRows:
    """A sample that lacks awaited members waits, on disk, for the rest of them until its shard ends."""
    waiting: dict[str, int] = {}
    with tempfile.TemporaryFile() as spool:

        def recall(offset: int) -> tuple[str, RawSample]:
            spool.seek(offset)
            where, sample = pickle.load(spool)
            return where, sample

        for entry in entries:
            if isinstance(entry, Rejected):
                yield entry
                continue
            where, sample = entry
            if (key := sample["__key__"]) in waiting:
                earlier = recall(waiting.pop(key))
                if not _clash(earlier[1], sample):
                    where, sample = earlier[0], earlier[1] | sample
                else:  # Another sample with the same key.
                    yield earlier
            if awaited and awaited <= kinds_of(tuple(sample)).union(sample):
                yield where, sample
            else:
                waiting[key] = spool.seek(0, 2)
                pickle.dump((where, sample), spool)
        yield from map(recall, waiting.values())


class Extracted(Layout):
    """Samples as `KEY.SUFFIX` files, the way `wdspipe extract` and `tar x` leave them."""

    name = "extracted"

    def fits(self) -> bool:
        if not self.path.is_dir() or any(getattr(self.options, name) is not None for name in _CHOICES):
            return False
        with suppress(StorageError):
            for _, names in islice(walk_files(self.path), 3):
                keys = {name.partition(".")[0] for name in names}
                if 2 * len({name.partition(".")[0] for name in names if name.endswith(_OWN_MEMBERS)}) > len(keys):
                    return True
        return (self.path / _MARKER).exists()

    def count(self) -> int:
        return len(self._samples)

    def image_format(self) -> str:
        return "keep"

    def files(self) -> list[Path]:
        return [self.path / name for members in self._samples.values() for name in members.values()]

    def fingerprint(self) -> str:
        """Names alone. Content is compared as it is read."""
        return digest_of(name for members in self._samples.values() for name in members.values())

    def records(self) -> Iterator[Record | Rejected]:
        for key, names in self._samples.items():
            yield from parsed(key, self._parse, key, names)

    def _parse(self, key: str, names: dict[str, str]) -> Iterator[Record]:
        suffix = image_suffix(names)
        image = self.path / names[suffix] if suffix else None
        yield Record(key=key, image=image, suffix=suffix, members=self._read(without(names, suffix)), info=None)

    def _read(self, names: Mapping[str, str]) -> dict[str, bytes]:
        return {suffix: read_file(f"{self.path}/{name}") for suffix, name in names.items()}

    @cached_property
    def _samples(self) -> dict[str, dict[str, str]]:
        """Each key's files by suffix. A key that lacks the usual members, such as a README's, is no sample."""
        samples: dict[str, dict[str, str]] = {}
        for prefix, names in walk_files(self.path):
            for name in names:
                if found := split_name(prefix + name):
                    key, suffix = found
                    samples.setdefault(key, {}).setdefault(suffix, prefix + name)
        counts = Counter(kind for names in samples.values() for kind in self._kinds(names))
        usual = usual_members(counts, len(samples))
        known, required = usual | OPTIONAL | {IMAGE, "txt", "cls"}, usual - OPTIONAL
        kept = (
            (key, {suffix: name for suffix, name in names.items() if self._kinds([suffix]) <= known})
            for key, names in samples.items()
        )
        return {key: names for key, names in kept if names and self._is_sample(names, required)}

    @staticmethod
    def _kinds(names: Iterable[str]) -> frozenset[str]:
        """A set may mix images and videos, so a video with its timeline counts as an image does."""
        return kinds_of(tuple(IMAGE if is_video_name(name) or video_described_by(name) else name for name in names))

    def _is_sample(self, names: dict[str, str], required: frozenset[str]) -> bool:
        with suppress(BadSample):
            return required <= self._kinds(names) or stands_alone(self._read(names))
        return False
