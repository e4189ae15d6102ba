"""Videos stay in their shards until they are loaded."""

import gzip
import itertools
import tarfile
import tracemalloc

import av
import numpy as np
import pytest

import wdspipe
from tests.clips import clip, numbers_of
from tests.curate.kit import run
from tests.storage.server import serve
from wdspipe.convert import convert
from wdspipe.loading import planning
from wdspipe.media.video import StoredVideo
from wdspipe.shards.tar.shard import TarShard
from wdspipe.shards.tar.unread import Unread
from wdspipe.storage.access import Storage

COUNT, PADDING = 24, 100_000


class Middle(wdspipe.Task):
    """Clip `n` has `2 n + 3` frames, so its middle frame tells it."""

    def prepare(self, sample, rng):
        if sample.caption.startswith("Skip"):
            raise wdspipe.Skip("unwanted")
        return sample, sample.videos[0], len(sample.videos[0].times)

    def load(self, item):
        sample, video, count = item
        assert "mp4" in sample
        assert sample.get("mp4") == video.data
        return sample.caption, count, numbers_of([np.asarray(video.decode())])[0]

    def collate(self, rows):
        return [item for [item] in rows]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for number in range(COUNT):
        unused = (PADDING + 8).to_bytes(4, "big") + b"free" + bytes(PADDING)
        (folder / f"{number:02}.mp4").write_bytes(clip(2 * number + 3) + unused)
        (folder / f"{number:02}.txt").write_text(f"{'Skip' if number % 2 else 'Keep'} {number} " + "x" * 700 * number)
    return folder


@pytest.fixture
def shards(source, tmp_path):
    convert(source, tmp_path / "shards", workers=0, shard_samples=8)
    return tmp_path / "shards"


@pytest.fixture(params=["unindexed", "indexed"])
def foreign(source, tmp_path, request):
    """As video2dataset lays them out: no timelines, and the words after the video."""
    (folder := tmp_path / "foreign").mkdir()
    for shard in range(3):
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for path in sorted(source.iterdir())[16 * shard :][:16]:
                tar.add(path, path.name)
    assert request.param == "unindexed" or run("index", folder).status == 0
    return folder


def loaded(shards, **options):
    loader = wdspipe.Loader(shards, Middle(), **{"batch_size": 1, "num_workers": 0, **options})
    items = [item for batch in loader for item in batch]
    for caption, count, middle in items:
        assert (count, middle) == (2 * (number := int(caption.split()[1])) + 3, number + 1)
    return [int(caption.split()[1]) for caption, *_ in items], loader.stats()


def test_a_store_sends_only_the_videos_that_are_loaded(shards):
    with serve(shards) as server:
        numbers, _ = loaded(f"{server.url}/")
    assert sorted(numbers) == list(range(0, COUNT, 2))
    spans = [wanted.removeprefix("bytes=").split("-") for path, wanted in server.requests if path.endswith(".tar")]
    # The task reads each of its videos three times.
    assert sum(int(last) - int(first) > PADDING for first, last in spans) == 3 * len(numbers)


@pytest.mark.slow
@pytest.mark.parametrize("ranges", [True, False])
def test_foreign_videos_stay_in_a_store_that_takes_ranges(foreign, ranges, monkeypatch):
    sizes, read_at = [], Unread.read_at
    monkeypatch.setattr(Unread, "read_at", lambda *given: sizes.append(given[0].size) or read_at(*given))
    with serve(foreign, ranges=ranges) as server:
        numbers, _ = loaded(f"{server.url}/{{0..2}}.tar")
    assert sorted(numbers) == list(range(0, COUNT, 2))
    assert len(set(sizes)) == (len(numbers) if ranges or (foreign / ".wdspipe").exists() else 0)


def test_foreign_videos_do_not_make_blocks_small(foreign, monkeypatch):
    test_large_videos_do_not_make_blocks_small(foreign, monkeypatch)


def test_foreign_videos_beside_an_unlisted_shard_are_left_too(foreign, source, tmp_path, monkeypatch):
    (foreign / "2.tar").rename(tmp_path / "2.tar")
    shards = [foreign / "0.tar", foreign / "1.tar", tmp_path / "2.tar"]
    test_large_videos_do_not_make_blocks_small(shards, monkeypatch)


@pytest.mark.parametrize("foreign", ["unindexed"], indirect=True)
def test_a_compressed_tar_or_a_command_gives_its_videos_in_small_blocks(foreign, monkeypatch):
    monkeypatch.setattr(planning, "BLOCK_BYTES", 2 * PADDING)
    (foreign / "0.tgz").write_bytes(gzip.compress((foreign / "0.tar").read_bytes(), 1))
    with serve(foreign) as server:
        for shard in foreign / "0.tgz", f"{server.url}/0.tgz", f"pipe:cat {foreign}/0.tar":
            assert 1 <= prepared_for_one_batch(shard) <= 4
            assert sorted(loaded(shard)[0]) == [0, 2, 4, 6]


@pytest.mark.slow
@pytest.mark.parametrize("foreign", ["indexed"], indirect=True)
@pytest.mark.parametrize("place", [b"Keep 2 xxx", b"free" + bytes(100)])
def test_an_index_guards_a_foreign_sample_whole(foreign, place, gpt2):
    data = bytearray((foreign / "0.tar").read_bytes())
    data[data.index(place, data.index(b"02.mp4")) + len(place) - 1] ^= 1
    (foreign / "0.tar").write_bytes(data)
    numbers, stats = loaded(foreign)
    assert (2 in numbers, len(numbers), stats["skipped"]["checksum mismatch"]) == (False, COUNT // 2 - 1, 1)
    list(words := wdspipe.Loader(foreign, wdspipe.Text(gpt2, 4096), batch_size=1, num_workers=0))
    assert words.stats()["skipped"]["checksum mismatch"] == 1


@pytest.mark.parametrize("muxing", [{}, {"movflags": "faststart"}])
def test_the_times_of_an_unread_mp4_come_from_its_tables(tmp_path, muxing, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 255, (60, 128, 128, 3), np.uint8)
    with av.open(path := tmp_path / "noise.mp4", "w", options=muxing) as container:
        stream = container.add_stream("libx264", 10, {"qp": "1", "preset": "superfast"}, width=128, height=128)
        for pixels in noise:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    sizes, read_at, data = [], Unread.read_at, path.read_bytes()
    monkeypatch.setattr(Unread, "read_at", lambda *given: sizes.append(given[2]) or read_at(*given))
    video = StoredVideo(Unread(TarShard(str(path), Storage()), 0, len(data)))
    assert video.timeline.to_json() == StoredVideo(data).timeline.to_json()
    assert sum(sizes) < len(data) / 4
    with pytest.raises(wdspipe.BadSample, match="cut"):
        _ = StoredVideo(Unread(TarShard(str(path), Storage()), 0, len(data) // 2)).timeline


def prepared_for_one_batch(shards):
    loader, prepared = wdspipe.Loader(shards, task := Middle(), batch_size=1, num_workers=0), []
    task.prepare = lambda *given: prepared.append(1) or Middle.prepare(task, *given)
    next(iter(loader))
    return len(prepared)


def test_large_videos_do_not_make_blocks_small(shards, monkeypatch):
    monkeypatch.setattr(planning, "BLOCK_BYTES", 4 * PADDING)
    assert prepared_for_one_batch(shards) == COUNT


@pytest.mark.slow
def test_workers_and_a_resume_give_the_same(shards):
    expected, _ = loaded(shards, num_workers=2)
    loader = wdspipe.Loader(shards, Middle(), batch_size=1, num_workers=2)
    first = [int(batch[0][0].split()[1]) for batch, _ in zip(loader, range(4), strict=False)][:4]
    resumed = wdspipe.Loader(shards, Middle(), batch_size=1, num_workers=2)
    resumed.load_state_dict(loader.state_dict())
    rest = [int(batch[0][0].split()[1]) for batch in resumed]
    assert (first, rest) == (expected[:4], expected[5:])


@pytest.mark.parametrize("place", [b"Keep 2 xxx", b'"frames": 7', b"free" + bytes(100)])
def test_one_altered_byte_of_the_words_or_the_video_costs_that_sample(shards, place):
    path = shards / "shard-000000.tar"
    data = bytearray(path.read_bytes())
    data[data.index(place, data.index(b"000000002.")) + len(place) - 1] ^= 1
    path.write_bytes(data)
    numbers, stats = loaded(shards)
    assert sorted(numbers) == [number for number in range(0, COUNT, 2) if number != 2]
    assert stats["skipped"]["checksum mismatch"] == 1


def test_words_are_checked_even_if_no_video_is_loaded(shards, gpt2):
    path = shards / "shard-000000.tar"
    path.write_bytes(path.read_bytes().replace(b"Keep 2 xxx", b"Keep 2 xyx"))
    loader = wdspipe.Loader(shards, wdspipe.Text(gpt2, 4096), batch_size=1, num_workers=0)
    list(loader)
    assert loader.stats()["skipped"]["checksum mismatch"] == 1


def test_a_member_after_the_video_is_not_lost(shards, tmp_path):
    with wdspipe.Writer(tmp_path / "other") as writer:
        for sample in wdspipe.read(shards):
            writer.write({name: sample[name] for name in ("__key__", "mp4.json", "mp4", "txt")})
    assert len(loaded(tmp_path / "other")[0]) == COUNT // 2


def test_an_unread_video_can_be_written_or_taken_out(foreign, tmp_path):
    task = Middle()
    task.load = lambda item: item[0]
    [sample] = next(iter(wdspipe.Loader(foreign, task, batch_size=1, num_workers=0, shuffle=False)))
    assert "mp4" not in dict.keys(sample)
    whole = next(each for each in wdspipe.read(foreign) if each.key == sample.key)
    for same in (sample, sample.replace(), sample.renamed({"words": "txt"}), sample | {}):
        assert "mp4" not in dict.keys(same) and dict(same)["mp4"] == whole["mp4"]
    assert {**sample} == dict(sample.items()) == whole and len(sample) == len(whole)
    assert sorted(sample) == sorted(sample.keys()) == sorted(whole) and whole["mp4"] in sample.values()
    assert sample == whole == sample and (sample != whole, sample != {}) == (False, True)
    assert list(reversed(sample)) == list(sample)[::-1] and sample.setdefault("mp4", b"") == whole["mp4"]
    with wdspipe.Writer(tmp_path / "copy") as writer:
        writer.write(sample)
    assert next(iter(wdspipe.read(tmp_path / "copy")))["mp4"] == sample.pop("mp4")
    assert ("mp4" in sample, sample.videos) == (False, [])


class Keeping(wdspipe.Task):
    """Packs by the number of frames, and keeps what `keep` takes of a sample."""

    max_length, max_cost = 60, 2

    def __init__(self, keep):
        self.keep = keep

    def prepare(self, sample, rng):
        return self.keep(sample), len(sample.videos[0].times), rng.random()

    def length(self, item):
        return item[1]

    def cost(self, item):
        return 1

    def collate(self, rows):
        return [item[1:] for row in rows for item in row]


@pytest.mark.parametrize(
    ("keep", "options"),
    [
        (lambda sample: sample["mp4"], {}),
        (lambda sample: sample.videos[0].data, {}),
        (lambda sample: sample, {"transform": lambda sample, rng: {**sample, "txt": b"New."}}),
        (lambda sample: sample, {"columns": {"bytes": "mp4"}}),
    ],
    ids=["member", "data", "transform", "columns"],
)
def test_videos_that_are_asked_for_early_are_not_held_for_a_whole_block(shards, keep, options):
    def batches_and_peak(task, **options):
        loader = wdspipe.Loader(shards, task, batch_size=1, num_workers=0, **options)
        tracemalloc.start()
        try:
            return list(loader), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    batches_and_peak(Keeping(keep), **options)  # Imports are not counted.
    expected, least = batches_and_peak(Keeping(lambda sample: None))
    batches, peak = batches_and_peak(Keeping(keep), **options)
    assert batches == expected and sum(map(len, batches)) == COUNT
    assert peak - least < COUNT * PADDING / 3


def test_a_length_that_changes_when_a_sample_is_prepared_again_is_refused(shards):
    task, calls = Keeping(None), itertools.count()
    task.prepare = lambda sample, rng: (sample["mp4"], 1 + (next(calls) >= COUNT))
    with pytest.raises(wdspipe.UsageError, match="draw only from the rng"):
        list(wdspipe.Loader(shards, task, batch_size=1, num_workers=0))


def test_a_timeline_is_not_believed_of_another_video(shards):
    sample = next(iter(wdspipe.read(shards)))
    sample["mp4"] = clip(7)
    assert len(sample.videos[0].times) == 7


def test_a_task_for_images_never_learns_the_caption_of_a_video(shards, gpt2):
    with pytest.raises(wdspipe.DataError, match="takes no video"):
        list(wdspipe.Loader(shards, wdspipe.Captions(gpt2), batch_size=1, num_workers=0))
