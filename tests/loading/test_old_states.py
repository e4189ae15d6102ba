"""Stored states give what remained, once. Each version's own code made its fixtures: never make them again."""

import json
from argparse import Namespace
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

import wdspipe
from tests.loading.kit import Numbers, check_resumes_exactly, index_folder, select, text_of, through_json, tokens_of
from tests.storage.server import serve
from tests.support import write_tar

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHARDS, BARE = FIXTURES / "format1" / "shards", FIXTURES / "format1" / "bare"
PIPED = f"pipe:cat {SHARDS}/shard-00000{{0..2}}.tar"
PETS = {"cats": 7, "dogs": 12, "eels": 5, "fish": 9}


def fixture(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def url():
    with serve(FIXTURES / "format1") as server:
        yield server.url


def first_release(name, tokenizer, url, **layout):
    options = {"seed": 7, "block_samples": 8, "batch_size": 2, **layout}
    if name == "get-data":
        args = Namespace(laion_shards=str(SHARDS), batch_size_laion=2, workers=2, max_length=64, vis_embed_size=4)
        vars(args).update(layout, seed=7, block_samples=8, use_format_v2=True)
        return wdspipe.get_data(args, wdspipe.Images(8), tokenizer, "ground_image_text").dataloader
    images = wdspipe.Images(8, crop="random", flip=True)
    grounded = wdspipe.GroundedCaptions(tokenizer, 96, 4, images, use_format_v2=True)
    if name == "mixed":
        return wdspipe.Loader({SHARDS: 2, PIPED: 1}, grounded, resampled=True, steps=8, **options)
    captions = wdspipe.Captions(tokenizer, 32, 4, wdspipe.Images(8))
    shards, task = {
        "indexed": (SHARDS, grounded),
        "streamed": (PIPED, grounded),
        "text": (SHARDS, wdspipe.Text(tokenizer, 9)),
        "buckets": (FIXTURES / "format1" / "shapes", wdspipe.Buckets(32, multiple=8)),
        "remote": (f"{url}/shards/manifest.json", captions),
        "remote-streamed": (f"{url}/bare/part-{{0..2}}.tar", captions),
    }[name]
    return wdspipe.Loader(shards, task, **options)


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 1])
@pytest.mark.parametrize("name", ["indexed", "streamed", "text", "buckets", "remote", "remote-streamed"])
def test_a_pass_of_version_1_gives_what_remained(gpt2, url, name, world_size):
    saved, batches, delivered = fixture(f"format1/{name}"), [], 0
    for rank in range(world_size):
        loader = first_release(name, gpt2, url, rank=rank, world_size=world_size)
        loader.load_state_dict(saved["states"][rank] if world_size == 2 else saved["states"])
        batches += loader
        delivered += loader.stats()["delivered"]
    assert delivered == 30
    remained = [batch for rank in saved["remaining"] for batch in rank]
    if name == "text":
        found = Counter(token for batch in batches for token in batch.input_ids.flatten().tolist())
        expected = Counter(token for _, rows in remained for row in rows for token in row)
        del found[gpt2.pad_token_id], expected[gpt2.pad_token_id]
    else:
        found = Counter(key for batch in batches for key in batch.keys)
        expected = Counter(
            key for batch in remained for key in (batch if name in ("indexed", "streamed") else batch[0])
        )
    assert found == expected


def check_whole_passes(states, loaders, pieces):
    """Nothing comes twice, and with what the states had delivered, each finished pass has all its 30 samples."""
    assert len({(*piece.address[:4], piece.start) for piece in pieces}) == len(pieces)
    for source, name in enumerate(loaders[0].stats()["mix"]):
        passes = min(loader.stats()["mix"][name]["passes"] for loader in loaders)
        before = sum(dict(state["counts"]["delivered"]).get(source, 0) for state in states)
        since = sum(piece.source == source and piece.pass_number < passes and not piece.start for piece in pieces)
        assert passes and before + since == 30 * passes


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixed", "get-data"])
def test_a_stream_of_version_1_finishes_its_passes(quick_workers, delivered_pieces, gpt2, url, name):
    states = fixture(f"format1/{name}")["states"]
    loaders = [first_release(name, gpt2, url, rank=rank, world_size=2) for rank in range(2)]
    for loader, state in zip(loaders, states, strict=True):
        loader.load_state_dict(state)
        for _ in range(4 if name == "mixed" else 1):
            list(islice(loader, 40))
    check_whole_passes(states, loaders, delivered_pieces)


def write_pets(folder, kind):
    for name, count in PETS.items():
        write_tar(folder / f"{name}.tar", [(f"{name}{n}.txt", text_of(n)) for n in range(count)])
    if kind == "indexed":
        index_folder(folder)


def pets(shards, state, max_length=5):
    loader = wdspipe.Loader(shards, Numbers(max_length, splits=True), batch_size=1, block_samples=16)
    loader.load_state_dict(state, allow_changes=True)
    return loader


def tokens_left(saved, names):
    lengths = {f"{name}{n}": int(text_of(n).split()[0]) for name in names for n in range(PETS[name])}
    return Counter((key, n) for key, length in lengths.items() for n in range(length)) - tokens_of(saved["before"])


@pytest.mark.parametrize("kind", ["indexed", "streamed"])
def test_split_samples_of_version_1_lose_no_token_and_take_changes_after_one_load(tmp_path, kind):
    write_pets(tmp_path, kind)
    fewer = [tmp_path / "cats.tar", tmp_path / "fish.tar"]
    for saved in fixture("format1/pets")[kind]:
        assert tokens_of(pets(tmp_path, saved["state"])) == tokens_left(saved, PETS)
        for shards, max_length in [(fewer, 5), (tmp_path, 8)]:
            with pytest.raises(wdspipe.StateError, match="load it with the loader that saved it"):
                pets(shards, saved["state"], max_length)
        again = through_json(pets(tmp_path, saved["state"]).state_dict())
        assert tokens_of(pets(fewer, again, 8)) == tokens_left(saved, ["cats", "fish"])
    check_resumes_exactly(lambda: pets(tmp_path, saved["state"]))


def test_a_cut_that_cannot_be_found_again_is_told(tmp_path, caplog):
    write_pets(tmp_path, "indexed")
    (tmp_path / "dogs.tar").write_bytes(bytes((tmp_path / "dogs.tar").stat().st_size))
    pets(tmp_path, fixture("format1/pets")["indexed"][0]["state"])
    assert "may lose the rest of one" in caplog.text


class Words(wdspipe.Task):
    """A batch is rows of (key, draw, some of the caption's words)."""

    def __init__(self, max_length, splits):
        self.max_length, self.splits = max_length, splits

    def prepare(self, sample, rng):
        return sample["__key__"], int(rng.integers(100)), sample["txt"].decode().split()

    def length(self, item):
        return len(item[2])

    def split(self, item, length):
        return (*item[:2], item[2][:length]), (*item[:2], item[2][length:])

    def collate(self, rows):
        return through_json(rows)


def second_release(file, name, rank, tmp_path):
    options = {"batch_size": 2, "resampled": True}
    if file in ("lanes", "workers"):  # Saved soon after a source and a shard were removed, on a smaller layout.
        mix = [
            wdspipe.MixSource(SHARDS / "shard-00000{0,2}.tar", {0: 1, 20: 3}, "indexed"),
            wdspipe.MixSource(BARE, 2, "streamed", Words(7, splits=True)),
        ]
        options |= {"lanes": 4, "mix_by": "tokens"} if file == "lanes" else {"num_workers": 2, "block_samples": 8}
        storage = wdspipe.Storage(run_samples=2)
        return wdspipe.Loader(mix, Words(12, splits=False), rank=rank, world_size=2, storage=storage, **options)
    if file == "lone":
        options |= {"block_samples": 8, "num_workers": 2}
    elif name == "corrected":
        options |= {"num_workers": 2}
    if name == "selection":  # It was widened just before the state was saved.
        keys = [sample["__key__"] for sample in wdspipe.read(BARE)]
        return wdspipe.Loader(select(BARE, tmp_path / "a.selection", keys[::2]), Words(12, False), **options)
    mix = [wdspipe.MixSource(SHARDS, 1, "indexed", Words(None, splits=False)), wdspipe.MixSource(BARE, 2, "streamed")]
    lanes = 4 if name.startswith("lanes") else None
    return wdspipe.Loader(BARE if name == "divided" else mix, Words(12, False), mix_by="tokens", lanes=lanes, **options)


def words_of(batches):
    return Counter((key, draw, word) for batch in batches for row in batch for key, draw, own in row for word in own)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    "lanes workers lone/kinds lone/kinds-unbegun lone/lanes-unbegun lone/selection later/corrected later/lanes "
    "later/divided".split(),
)
def test_a_stream_of_version_2_gives_what_remained(quick_workers, quick_measuring, delivered_pieces, tmp_path, case):
    file, _, name = case.partition("/")
    saved = fixture(f"states2/{file}")
    states, remained = ([saved[name]["state"]], [saved[name]["remaining"]]) if name else saved.values()
    loaders = [second_release(file, name, rank, tmp_path) for rank in range(len(states))]
    for loader, state, batches in zip(loaders, states, remained, strict=True):
        loader.load_state_dict(state)
        assert batches and not words_of(batches) - words_of(islice(loader, 250))
    if name not in ("", "selection"):
        check_whole_passes(states, loaders, delivered_pieces)
    assert len({(*piece.address[:2], piece.key, piece.start) for piece in delivered_pieces}) == len(delivered_pieces)


def third_release(name, rank=0):
    """Mixes whose sources share rows, so that samples wait in windows."""
    amounts, options = {
        "lanes": (({"weight": {0: 1, 20: 3}}, {"weight": 2}), {"resampled": True, "lanes": 4, "mix_by": "tokens"}),
        "passes": (({"passes": 2.5}, {"passes": 1.5}), {"num_workers": 2}),
    }[name]
    mix = [
        wdspipe.MixSource(SHARDS, name="indexed", **amounts[0]),
        wdspipe.MixSource(BARE, name="streamed", **amounts[1]),
    ]
    return wdspipe.Loader(mix, Words(24, splits=False), batch_size=2, rank=rank, world_size=2, **options)


@pytest.mark.parametrize("name", ["lanes", "passes"])
def test_a_mix_of_version_3_gives_what_remained_and_its_addresses_hold(quick_workers, name):
    saved = fixture(f"states3/{name}")
    for rank, (state, remained) in enumerate(zip(saved["states"], saved["remaining"], strict=True)):
        loader = third_release(name, rank)
        loader.load_state_dict(state)
        found = words_of(islice(loader, 250))
        assert remained and (found == words_of(remained) if name == "passes" else found >= words_of(remained))
    assert third_release(name).rebuild(saved["address"]) == saved["batch"]
