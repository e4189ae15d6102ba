"""Tiny data sets and tasks whose batches say exactly what was delivered."""

import json
from collections import Counter
from functools import partial
from itertools import islice

import wdspipe
from tests.support import write_tar
from wdspipe.loading.supply import local_feed

SKIP_MISSING = wdspipe.Storage(skip_missing=True)


class Numbers(wdspipe.Task):
    """Each sample's `txt` is "LENGTH FATE". A batch is rows of (key, draw, first token, length)."""

    def __init__(self, max_length=None, splits=False):
        self.max_length = max_length
        self.splits = splits

    def prepare(self, sample, rng):
        length, fate = sample["txt"].decode().split()
        if fate == "filtered":
            raise wdspipe.Skip("filtered")
        if fate == "bug":
            raise ZeroDivisionError("a bug in the task")
        return sample["__key__"], rng.random(), 0, int(length), fate

    def length(self, item):
        return item[3]

    def split(self, item, length):
        key, draw, first, whole, fate = item
        return (key, draw, first, length, fate), (key, draw, first + length, whole - length, fate)

    def load(self, item):
        if item[4] == "rotten":
            raise wdspipe.Skip("rotten")
        return item

    def collate(self, rows):
        return [[item[:4] for item in row] for row in rows]

    def settings(self):
        return {"max_length": self.max_length}


class Bucketed(Numbers):
    def bucket(self, item):
        return item[3] % 4


def text_of(number, faults=False):
    fate = "filtered" if faults and number % 7 == 3 else "rotten" if faults and number % 5 == 2 else "fine"
    return f"{1 + number * 7 % 9} {fate}".encode()


def make_shards(folder, counts, *, indexed=True, faults=False, prefix="s"):
    """Shards of the given sizes. Gives each key's text."""
    texts = {f"{prefix}{number:06d}": text_of(number, faults) for number in range(sum(counts))}
    pairs = iter(texts.items())
    for shard, count in enumerate(counts):
        members = [(f"{key}.txt", text) for key, text in islice(pairs, count)]
        write_tar(folder / f"part-{shard:03d}.tar", members)
    if indexed:
        index_folder(folder)
    return texts


def index_folder(folder):
    from wdspipe.shards.manifest import Entry, Manifest
    from wdspipe.shards.tar.survey import survey_tar

    (folder / ".wdspipe").mkdir(exist_ok=True)
    entries = []
    for path in sorted(folder.glob("*.tar")):
        survey = survey_tar(str(path), wdspipe.Storage())
        (folder / ".wdspipe" / f"{path.name}.index").write_bytes(survey.index.data)
        entries.append(Entry(path.name, survey.count, path.stat().st_size, indexed=True))
    (folder / "manifest.json").write_bytes(Manifest(entries).to_bytes())


class WorkersInThisProcess:
    """Stands in for `Workers`: the same readers in the same rotation, without the cost of starting processes."""

    is_reusable = has_lost_one = False

    def __init__(self, config, *options):
        self.feed = partial(local_feed, config)


def keys_of(batches):
    return [key for batch in batches for row in batch for key, _, first, _ in row if first == 0]


def tokens_of(batches):
    return Counter(
        (key, token)
        for batch in batches
        for row in batch
        for key, _, first, length in row
        for token in range(first, first + length)
    )


def through_json(state):
    return json.loads(json.dumps(state))


def counts_of(loader):
    return {name: value for name, value in loader.stats().items() if name != "timing"}


def check_resumes_exactly(make_loader, limit=None, view=lambda batch: batch, cuts=None):
    """At every cut, a new loader gives the remaining batches and ends with the same counts."""
    unbroken = make_loader()
    states, expected = [through_json(unbroken.state_dict())], []
    for batch in islice(unbroken, limit):
        expected.append(view(batch))
        states.append(through_json(unbroken.state_dict()))
    assert expected
    for cut in cuts or range(len(states)):
        resumed = make_loader()
        resumed.load_state_dict(states[cut])
        assert [view(batch) for batch in islice(resumed, limit and limit - cut)] == expected[cut:]
        assert counts_of(resumed) == counts_of(unbroken)
    return expected


class Shared(Numbers):
    """Tasks that share batches, like two of one model. `tag` is a setting, and changes nothing else."""

    def __init__(self, max_length=None, splits=False, tag=""):
        super().__init__(max_length, splits)
        self.tag = tag

    def shares_batches(self, other):
        return isinstance(other, Shared)

    def settings(self):
        return {**super().settings(), "tag": self.tag}


def select(shards, out, keys):
    """A selection of those keys, made by the command."""
    from wdspipe.cli.main import build_app

    out.with_suffix(".txt").write_text("".join(f"{key}\n" for key in keys))
    out.unlink(missing_ok=True)
    arguments = ["select", str(shards), str(out), "--keys", str(out.with_suffix(".txt"))]
    assert not build_app(arguments)(arguments, standalone_mode=False)
    return out
