import pickle
import tarfile
from datetime import date
from itertools import islice

import pytest
import torch
import webdataset as wds
from webdataset.tariterators import tar_file_expander, url_opener

import wdspipe
from tests.flamingo import sets
from tests.flamingo.sets import PIXELS, SLOTS, as_lists
from tests.support import tar_bytes, write_tar
from wdspipe import ConcatDataset, ResampledShards, SharedEpoch, group_by_keys_nothrow, tarfile_to_samples_nothrow
from wdspipe.flamingo import collate, decode, tokenize


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return sets.write_shards(tmp_path_factory.mktemp("six"), map(sets.grounded, range(24)), shards=6)


def one_pass(shards, *stages):
    urls = sorted(map(str, shards.glob("*.tar")))
    return wds.DataPipeline(wds.SimpleShardList(urls), tarfile_to_samples_nothrow, *stages)


def keys(*stages):
    return [sample["__key__"] for sample in wds.DataPipeline(*stages)]


def test_passes_are_without_replacement_and_differ(shards):
    urls = [source["url"] for source in wdspipe.ResampledShards2(shards, 12, None, True, 0)]
    assert sorted(urls[:6]) == sorted(urls[6:]) == sorted(map(str, shards.iterdir())) and urls[:6] != urls[6:]
    assert urls == [source["url"] for source in ResampledShards(shards, 12, epoch=SharedEpoch(1))]
    assert list(ResampledShards(shards, 12, lambda: 1)) != list(ResampledShards(shards, 12, lambda: 2))


@pytest.mark.parametrize(("world_size", "nshards"), [(2, 3), (12, 1)], ids=["more shards", "fewer shards"])
def test_ranks_divide_a_pass(shards, world_size, nshards):
    parts = [ResampledShards(shards, nshards, rank=rank, world_size=world_size) for rank in range(world_size)]
    seen = [key for part in parts for key in keys(part, tarfile_to_samples_nothrow)]
    assert sorted(seen) == [f"{number:03d}" for number in range(24)]


def test_workers_that_are_started_anew_divide_a_new_order(shards):
    pipeline = wds.DataPipeline(ResampledShards(shards, 3), tarfile_to_samples_nothrow)
    loader = wds.WebLoader(pipeline, batch_size=None, num_workers=2)
    once, again = ([sample["__key__"] for sample in loader] for _ in range(2))
    assert once != again and sorted(once) == sorted(again) == [f"{number:03d}" for number in range(24)]


@pytest.mark.slow
def test_a_spawned_persistent_worker_sees_the_shared_epoch(shards, gpt2):
    epoch = SharedEpoch()
    task = wdspipe.GroundedCaptions(gpt2, 64, SLOTS, PIXELS, use_format_v2=True)
    stages = tarfile_to_samples_nothrow, decode(), tokenize(task)
    samples = wds.DataPipeline(ResampledShards(shards, 3, epoch=epoch), *stages)
    rows = ConcatDataset(samples, 64, gpt2.eos_token_id, gpt2.pad_token_id)
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    info = wdspipe.DataInfo(wds.WebLoader(rows, batch_size=2, collate_fn=collate, **spawned), shared_epoch=epoch)
    before = as_lists(list(info.dataloader))
    info.set_epoch(4)
    here = wds.WebLoader(rows, batch_size=2, collate_fn=collate)
    assert before != as_lists(list(info.dataloader)) == as_lists(list(here))


@pytest.mark.slow
@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("max_length", [15, 33, 64])
def test_rows_equal_the_loaders(tmp_path, gpt2, max_length, single):
    shards = sets.write_shards(tmp_path, map(sets.grounded, range(24)), shards=1)
    task = wdspipe.GroundedCaptions(gpt2, max_length, SLOTS, wdspipe.Images(8), single=single)
    samples = one_pass(shards, decode(), tokenize(task))
    covlm = {"endofmedia_id": 1, "image_embedding_size": SLOTS, "box_id": 2, "visual_id": 3}
    rows = list(ConcatDataset(samples, max_length, gpt2.eos_token_id, gpt2.pad_token_id, single=single, **covlm))
    (batch,) = wdspipe.Loader(shards, task, batch_size=24, shuffle=False)
    fields = batch.images, batch.image_counts, batch.image_starts, batch.input_ids, batch.attention_mask, batch.boxes
    assert as_lists(collate(rows)) == as_lists([*fields, [[[]] * count for count in batch.image_counts]])


def test_text_rows_equal_the_loaders(tmp_path, gpt2):
    shards, task = sets.write_shards(tmp_path, map(sets.text, range(20)), shards=1), wdspipe.Text(gpt2, 16)
    rows = list(ConcatDataset(one_pass(shards, tokenize(task)), 16, gpt2.eos_token_id, gpt2.pad_token_id))
    (batch,) = wdspipe.Loader(shards, task, batch_size=100, shuffle=False)
    assert as_lists(collate(rows)) == as_lists([batch.input_ids, batch.attention_mask])


def test_the_packer_takes_padded_tuples_of_ones_own():
    sample = torch.zeros(3, 2, 2), torch.tensor([[1, 7, 0, 8, 0]]), torch.tensor([[1, 1, 1, 1, 0]])
    full, last = ConcatDataset([sample] * 3, 8, 2, 0, media_id=7)
    assert as_lists(full[1:]) == [2, [2, 6], [1, 7, 0, 8] * 2, [1] * 8, [], [[], []]]
    assert as_lists(last[3:5]) == [[1, 7, 0, 8, 2, 0, 0, 0], [1] * 5 + [0] * 3]
    for samples, options, message in [
        ([sample], (3, 2, 0), "same max_length"),
        ([sample], (8, 2), "needs pad_id"),
        ([{"txt": "a", "jpg": b""}], (8, 2), "tokenize"),
    ]:
        with pytest.raises(wdspipe.UsageError, match=message):
            list(ConcatDataset(samples, *options))


def test_decode_gives_values_and_refuses_classes(tmp_path, caplog):
    samples = [sets.grounded(9) | {"json": {"a": 1}}, {"data.pyd": pickle.dumps(date(2020, 1, 1))}]
    (sample,) = one_pass(sets.write_shards(tmp_path, samples), decode(pictures=True))
    assert (sample["txt"], sample["json"], sample["png"].size) == (samples[0]["txt"], {"a": 1}, (24, 16))
    assert torch.equal(sample["logits.pyd"], samples[0]["logits.pyd"])
    assert "part-1.tar, sample '001': unsafe pickle" in caplog.text
    with pytest.raises(wdspipe.DataError, match="unsafe pickle"):
        list(one_pass(tmp_path, decode(handler=wds.reraise_exception)))


def test_damage_is_reported_and_costs_only_its_samples(tmp_path, caplog):
    sets.write_shards(tmp_path, map(sets.text, range(6)))
    cut = tmp_path / "part-0.tar"
    cut.write_bytes(cut.read_bytes()[: cut.read_bytes().index(b"2 x0") + 2])
    sources = [{"url": str(tmp_path / name)} for name in ("part-0.tar", "absent.tar", "part-1.tar")]
    assert keys(lambda: sources, tarfile_to_samples_nothrow) == ["000", "001", "003", "004", "005"]
    assert "part-0.tar" in caplog.text and "absent.tar does not exist" in caplog.text
    assert len(list(tarfile_to_samples_nothrow(sources, handler=wds.ignore_and_stop))) == 2


@pytest.mark.slow
def test_a_useless_stream_ends_in_an_error(tmp_path, gpt2):
    (tmp_path / "junk.tar").write_bytes(b"junk" * 500)
    with pytest.raises(wdspipe.DataError, match=r"nothing usable.*junk\.tar"):
        next(tarfile_to_samples_nothrow(ResampledShards(tmp_path / "junk.tar")))
    shard = write_tar(tmp_path / "other.tar", [(f"{number}.cls", b"1") for number in range(500)])
    stage = tokenize(wdspipe.Text(gpt2), handler=wds.ignore_and_continue)
    with pytest.raises(wdspipe.DataError, match=r"nothing usable.*txt is wanted, and the sample has cls"):
        next(stage(tarfile_to_samples_nothrow(ResampledShards(shard))))


def test_bugs_are_not_swallowed_and_other_tasks_are_refused(shards, gpt2):
    task = wdspipe.Captions(gpt2, images=lambda image: torch.zeros(3, 8, 8) + 1 // (image.width - 24))
    with pytest.raises(ZeroDivisionError):
        list(islice(one_pass(shards, tokenize(task)), 1))
    with pytest.raises(wdspipe.UsageError, match="give a Conversations to a Loader"):
        tokenize(wdspipe.Conversations(gpt2))


def test_grouping_webdatasets_own_files(tmp_path):
    names = ["a.JPG", "._a.jpg", "a.txt", "a.jpg", "README", "b.jpg"], ["b.txt"]
    tars = [write_tar(tmp_path / f"{n}.tar", [(name, b"x") for name in some]) for n, some in enumerate(names)]

    def grouped(**options):
        files = tar_file_expander(url_opener([{"url": str(tar)} for tar in tars]))
        return [" ".join([s["__key__"], *list(s)[2:]]) for s in group_by_keys_nothrow(files, **options)]

    assert grouped() == ["a jpg txt", "a jpg", "b jpg", "b txt"]
    assert grouped(suffixes=["txt"]) == ["a txt", "b txt"]
    assert grouped(lcase=False) == ["a JPG txt jpg", "b jpg", "b txt"]


@pytest.mark.parametrize("world_size", [1, 3])
def test_a_weight_multiplies_how_often_each_of_its_shards_comes(tmp_path, world_size):
    few = sets.write_shards(tmp_path / "few", [{"txt": "few"}] * 6, shards=1)
    many = sets.write_shards(tmp_path / "many", [{"txt": "many"}] * 24, shards=4)
    shards = wdspipe.ResampledShards2(f"{few}::{many}::absent", weights="2::1::0", rank=0, world_size=world_size)
    texts = [sample["txt"] for sample in islice(wdspipe.tarfile_to_samples_nothrow(shards), 3000)]
    assert texts.count(b"few") == pytest.approx(1000, abs=150)
    for weights in "1", [1, -1], "a::b", [0, 0]:
        with pytest.raises(wdspipe.UsageError, match="a number for each of the 2 sources"):
            wdspipe.ResampledShards2([few, many], weights=weights)


def test_files_are_renamed_and_selected_as_webdataset_does(tmp_path):
    names = [f"{key}{end}" for key in "abc" for end in (".JPEG", "_mask.png", ".txt", ".npy")]
    url = str(write_tar(tmp_path / "a.tar", [(name, name.encode()) for name in names]))
    options = {
        "rename_files": lambda name: name.replace("_mask", ".mask"),
        "select_files": lambda name: name.endswith((".JPEG", ".mask.png")),
    }

    def members(samples):
        return [{name: value for name, value in sample.items() if name[:2] != "__"} for sample in samples]

    theirs = members(wds.tariterators.tarfile_samples([{"url": url}], **options))
    assert theirs[0] == {"jpeg": b"a.JPEG", "mask.png": b"a_mask.png"}
    assert members(wdspipe.tarfile_to_samples_nothrow([{"url": url}], **options)) == theirs
    ranks = [wdspipe.ResampledShards(url, 1, rank=rank, world_size=2) for rank in range(2)]
    divided = [sample for shards in ranks for sample in members(wdspipe.tarfile_to_samples_nothrow(shards, **options))]
    assert sorted(divided, key=str) == theirs


def renamed(path):
    """The samples under new keys and without their arrays, and the errors."""
    errors = []
    samples = tarfile_to_samples_nothrow(
        [{"url": str(path)}],
        lambda error: errors.append(str(error)) or True,
        rename_files=lambda name: f"new/{name.replace('_mask', '.mask')}",
        select_files=lambda name: not name.endswith(".npy"),
    )
    return {sample["__key__"]: sample for sample in samples}, errors


@pytest.mark.parametrize("cut", ["b_mask.png", "b.npy", "b.txt"])
def test_a_cut_leaves_no_half_of_a_renamed_sample(tmp_path, cut):
    names = [f"{key}{end}" for key in "ab" for end in (".jpg", "_mask.png", ".npy", ".txt")]
    data = tar_bytes((name, name.upper().encode()) for name in names)
    (tmp_path / "a.tar").write_bytes(data[: data.index(cut.upper().encode()) + 2])
    samples, (error,) = renamed(tmp_path / "a.tar")
    assert list(samples) == ["new/a"]
    assert "cut shard" in error


def test_a_hard_link_is_followed_to_a_file_that_was_renamed_or_left_out(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a_mask.png", b"mask"), ("a.npy", b"array")])
    with tarfile.open(path, "a") as tar:
        for name, target in ("b_mask.png", "a_mask.png"), ("b.bin", "a.npy"):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.LNKTYPE, target
            tar.addfile(link)
    samples, errors = renamed(path)
    assert (samples["new/b"]["mask.png"], samples["new/b"]["bin"], errors) == (b"mask", b"array", [])
