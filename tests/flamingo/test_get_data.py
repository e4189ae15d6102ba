"""Each type's sequence, from shards that plain webdataset wrote with torch tensors."""

from argparse import Namespace
from itertools import islice

import numpy as np
import pytest
import torch
from transformers import CLIPImageProcessor

import wdspipe
from tests.flamingo import sets
from tests.flamingo.sets import PIXELS, SLOTS, as_lists
from tests.loading.kit import check_resumes_exactly, through_json
from tests.tasks.checks import marker

LENGTH, COUNT = 80, 24
SAMPLES = {
    "ground_image_text": sets.grounded,
    "image_text": sets.grounded,
    "instruct": sets.relation,
    "vqav2": sets.conversation,
    "pile": sets.text,
    "mmc4": sets.crossed_document,
}


def as_tensor(image):
    return torch.from_numpy(np.array(image.resize((8, 8)))).permute(2, 0, 1).float()


@pytest.fixture(scope="module")
def data_of(tmp_path_factory, gpt2):
    folder = tmp_path_factory.mktemp("sets")
    for name, make in SAMPLES.items():
        sets.write_shards(folder / name, map(make, range(COUNT)))

    def build(name, tokenizer=None, processor=as_tensor, epoch=0, floor=None, **options):
        source = name if name in ("pile", "mmc4") else "laion"
        usual = {f"{source}_shards": f"{folder}/{name}/part-{{0..1}}.tar", f"batch_size_{source}": 2, "workers": 0}
        args = Namespace(**usual | {"max_length": LENGTH, "vis_embed_size": SLOTS} | options)
        tokenizer = tokenizer or (sets.flamingo_tokenizer() if name == "mmc4" else gpt2)
        if floor is None:
            return wdspipe.get_data(args, processor, tokenizer, name, epoch)
        return wdspipe.get_dataset_fn(name)(args, image_processor=processor, tokenizer=tokenizer, floor=floor)

    return build


def first(info, count=3):
    return as_lists(list(islice(info.dataloader, count)))


def check_first_five(batch, tokenizer):
    images, counts, starts, ids, mask = batch[:5]
    assert images.dtype == torch.float32 and images.shape == (sum(counts), 3, 8, 8)
    assert ids.dtype == mask.dtype == torch.int64 and ids.shape == mask.shape == (2, LENGTH)
    assert list(map(len, starts)) == counts
    block = [marker(tokenizer, "image"), *[tokenizer.pad_token_id] * SLOTS, marker(tokenizer, "endofimage")]
    for row, attention, row_starts in zip(ids, mask, starts, strict=True):
        for start in row_starts:
            assert row[start - 1 : start + SLOTS + 1].tolist() == block and attention[start : start + SLOTS].all()


def test_ground_image_text(data_of, gpt2):
    loader = data_of("ground_image_text", workers=2, use_format_v2=True, add_visual_token=True).dataloader
    assert isinstance(loader, wdspipe.Loader)
    seen = []
    for batch in islice(loader, 8):
        images, counts, _, ids, _, groups, relations = batch
        check_first_five(batch, gpt2)
        assert len(groups) == ((ids == marker(gpt2, "visual")) | (ids == marker(gpt2, "previsual"))).sum()
        assert as_lists(groups) == [[[left / 256, 0.25, left / 256 + 0.25, 0.75]] for left in sets.shades(images)]
        assert relations == [[[]] * count for count in counts]
        assert marker(gpt2, "endofattr") not in ids
        seen += sets.shades(images)
    assert set(seen) == set(range(COUNT)) and loader.stats()["delivered"] == len(seen) > COUNT
    loader.close()


def test_relations_reach_the_batch(data_of, tmp_path):
    sets.write_relations(tmp_path / "part-0", sets.RECORDS)
    batches = list(islice(data_of("ground_image_text", relation_root=tmp_path).dataloader, 6))
    found = {
        shade: image
        for batch in batches
        for shade, image in zip(sets.shades(batch[0]), [image for row in batch[6] for image in row], strict=True)
    }
    assert found[1][0]["bbox"] == [[0.25, 0, 0.5, 1]] and found[2] == []


@pytest.mark.parametrize(("name", "items"), [("image_text", 5), ("instruct", 6), ("vqav2", 6)])
def test_other_types_with_an_image_block(data_of, gpt2, name, items):
    for batch in islice(data_of(name).dataloader, 3):
        assert type(batch) is tuple and len(batch) == items
        check_first_five(batch, gpt2)
        boxes = ((batch[3] == marker(gpt2, "box")) | (batch[3] == marker(gpt2, "prebox"))).sum()
        assert boxes == (len(torch.cat(batch[5])) if name == "instruct" else 0)
        if name == "vqav2":
            learned = batch[5] != -100
            assert torch.equal(batch[5][learned], batch[3][learned]) and "USER" not in gpt2.decode(batch[5][learned])


def test_single(data_of):
    assert next(iter(data_of("ground_image_text", single=True).dataloader))[1] == [1, 1]


def test_pile(data_of, gpt2):
    ids, mask = next(iter(data_of("pile", processor=None).dataloader))
    assert ids.shape == (2, LENGTH) and mask.all() and ids[0, 0] == gpt2.bos_token_id


@pytest.mark.slow
def test_open_flamingo_captions(data_of):
    tokenizer = sets.flamingo_tokenizer()
    loader = data_of("image_text", tokenizer, train_num_samples_laion=5).dataloader
    batches = list(loader)
    assert (len(batches), len(loader), loader.num_batches, loader.num_samples) == (3, 3, 3, 6)
    images, (ids, mask) = batches[0]
    assert images.shape == (2, 3, 8, 8) and ids.shape == mask.shape == (2, 32)
    caption = sets.grounded(int(sets.shades(images)[1]))["txt"]
    assert sets.spelled(tokenizer, ids[1][mask[1] == 1]) == f"<image>{caption}<|endofchunk|>|"


def test_mmc4(data_of):
    images, pairs = next(iter(data_of("mmc4").dataloader))
    assert images.shape == (2, 6, 3, 8, 8) and type(pairs) is list
    assert [[list(part.shape) for part in pair] for pair in pairs] == [[[1, 256], [1, 256]]] * 2
    number = sets.shades(images)[0]
    assert sets.shades(images[0]) == [number, number + 100, 0, 0, 0, 0]
    with pytest.raises(wdspipe.DataError, match="too few images"):
        next(iter(data_of("mmc4", mmc4_textsim_threshold=0.31, loader_patience=100).dataloader))


def test_a_transformers_processor_works(data_of):
    processor = CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    theirs, ours = (first(data_of("instruct", processor=one), 1)[0][0] for one in (processor, wdspipe.Images(8)))
    np.testing.assert_allclose(theirs, ours, atol=1e-5)


def test_num_batches_is_nominal(data_of):
    assert data_of("image_text", batch_size_laion=7, world_size=3, rank=1).dataloader.num_batches == 71_428_572
    assert data_of("pile", batch_size_pile=7, world_size=3, floor=True).dataloader.num_batches == 71_428_571


def test_missing_options_take_their_defaults(tmp_path, gpt2):
    shards = sets.write_shards(tmp_path, map(sets.grounded, range(20)))
    info = wdspipe.get_data({"laion_shards": shards, "max_length": None}, None, gpt2, "image_text")
    images, counts, _, ids, _ = next(iter(info.dataloader))
    assert (images.shape, counts, ids.shape, info.sampler) == ((16, 3, 224, 224), [2] * 8, (8, 608), None)
    info.dataloader.close()


def test_ranks_divide_each_pass(data_of):
    ranks = [data_of("instruct", processor=PIXELS, rank=rank, world_size=2).dataloader for rank in range(2)]
    seen = [shade for loader in ranks for batch in islice(loader, 6) for shade in sets.shades(batch[0])]
    assert sorted(seen) == list(range(COUNT))


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_every_type_resumes_exactly(data_of, name):
    check_resumes_exactly(lambda: data_of(name).dataloader, limit=14, view=as_lists, cuts=[1, 13])


def test_the_epoch_changes_the_order(data_of):
    info = data_of("pile")
    info.set_epoch(5)
    assert info.shared_epoch.get_value() == 5
    assert first(info) == first(data_of("pile", epoch=5)) != first(data_of("pile"))


@pytest.mark.parametrize("iterated", [False, True])
def test_a_loaded_state_wins_over_the_next_set_epoch_only(data_of, iterated):
    unbroken, resumed = data_of("pile"), data_of("pile")
    first(unbroken)
    resumed.dataloader.map(as_lists).load_state_dict(through_json(unbroken.dataloader.state_dict()))
    if not iterated:
        resumed.set_epoch(3)
    assert first(resumed) == first(unbroken)
    resumed.set_epoch(9)
    assert first(resumed) == first(data_of("pile", epoch=9))


def test_open_flamingos_loop_resumes_between_epochs(data_of):
    def run(epochs, states=()):
        infos = [data_of("mmc4", processor=PIXELS, train_num_samples_mmc4=6, seed=seed) for seed in range(2)]
        for info, state in zip(infos, states, strict=False):
            info.dataloader.load_state_dict(state)
        steps = []
        for epoch in epochs:
            for info in infos:
                info.set_epoch(epoch)
            steps += [sets.shades(a[0]) + sets.shades(b[0]) for a, b in zip(*(info.dataloader for info in infos))]  # noqa: B905
        return steps, [info.dataloader.state_dict() for info in infos]

    whole, _ = run(range(3))
    begun, states = run(range(1))
    assert len(whole) == 9 and begun + run(range(1, 3), states)[0] == whole


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("laion", {}, "dataset_type must be one of 'ground_image_text', .*'mmc4', not 'laion'"),
        ("pile", {"pile_shards": None}, "args needs pile_shards"),
        ("image_text", {"vis_embed_size": 78}, "raise max_length above 81"),
        ("image_text", {"batch_size_laion": 0}, "batch_size_laion must be"),
        ("ground_image_text", {"roi_align": True}, "roi_output_size"),
    ],
)
def test_bad_arguments_are_refused_when_the_loader_is_built(data_of, name, options, message):
    with pytest.raises(ValueError, match=message):
        data_of(name, **options)


@pytest.mark.slow
def test_the_tokenizer_must_have_one_trainers_markers(data_of, gpt2):
    tokenizer = sets.plain_tokenizer()
    with pytest.raises(ValueError, match=r"for CoVLM's, .*add_markers.* for OpenFlamingo's, .*add_special_tokens"):
        data_of("image_text", tokenizer)
    with pytest.raises(ValueError, match="mmc4 needs: load it afresh, and for OpenFlamingo's"):
        data_of("mmc4", gpt2)
    with pytest.raises(ValueError, match="instruct needs: load it afresh, and for CoVLM's"):
        data_of("instruct", sets.flamingo_tokenizer())
    wdspipe.add_markers(tokenizer).add_tokens(["<image>", "<|endofchunk|>"])
    with pytest.raises(ValueError, match=r"has both .* add one set"):
        data_of("image_text", tokenizer)


def test_rows_without_boxes_come_last_as_covlms_model_needs(data_of, gpt2):
    loader = data_of("ground_image_text", prob_ground=0.5, single=True, batch_size_laion=12).dataloader
    has_boxes = (next(iter(loader))[3] == marker(gpt2, "box")).any(dim=1).tolist()
    assert has_boxes == sorted(has_boxes, reverse=True) and len(set(has_boxes)) == 2
