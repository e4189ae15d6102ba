"""Videos for each family, against its real model and its video processor."""

import copy
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from itertools import islice

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from transformers.video_utils import VideoMetadata

import wdspipe
from tests.clips import clip, numbers_of
from tests.models import kit
from tests.pages import ROOT
from tools.sweep.tiny import build
from wdspipe import ModelInputs, Video
from wdspipe.inspect.preview.model_view import first_rows
from wdspipe.media.video import StoredVideo

NAMES = ["qwen2", "qwen2.5", "qwen3", "smolvlm", "internvl", "onevision"]
UNEVEN = np.cumsum([0, *[0.02, 0.033, 0.5, 0.05] * 15])[:60].round(3)
SOME = Video(fps=2, max_frames=6)


@cache
def parts(name):
    """The kit's, with a template that prints videos as the model's own does, and video settings of its size."""
    processor, config = build("llava_onevision") if name == "onevision" else kit.kit(name)
    processor = copy.deepcopy(processor)
    printed = {"smolvlm": "", "internvl": "<video>\\n", "onevision": f"{processor.video_token}\\n"}
    video = printed.get(name, "<|vision_start|><|video_pad|><|vision_end|>")
    branch = "{% elif c.type == 'video' %}{{ '" + video + "' }}{% else %}"
    processor.chat_template = processor.chat_template.replace("{% else %}", branch)
    if hf.utils.is_torchvision_available():
        images = processor.image_processor
        settings = {"size": dict(images.size)}
        if name == "qwen3":
            settings = {"size": {"shortest_edge": 4096, "longest_edge": 100_000}}
        elif name == "smolvlm":
            settings |= {"max_image_size": images.max_image_size, "fps": 1, "num_frames": 64}
        processor.video_processor = type(processor.video_processor)(**settings)
    return kit.Kit(processor, config)


def task_of(name, max_length=8192, **settings):
    return ModelInputs(parts(name).processor, max_length, model=parts(name).config, **settings)


@cache
def cached_clip(count, rate):
    return clip(count, rate)


def captioned(count=60, rate=10, key="clip", text="It counts."):
    return {"__key__": key, "mp4": cached_clip(count, rate), "txt": text}


def talk(question="First <video>, then <image> and <video>. Which?"):
    sample = kit.conversation(question, "The second.", sizes=[(120, 80)])
    return sample | {"0.mp4": cached_clip(33, 10), "1.mp4": clip(45, 5, size=(64, 96))}


def shown(batch):
    """The numbers that each video's frames show, and the times that the batch gives them."""
    videos = [image for row in batch.rows for sample in row for image in sample.images if image.tiling.times]
    frames = batch.videos.frames(batch)
    return [(numbers_of(own), video.tiling.times) for own, video in zip(frames, videos, strict=True)]


def run_python(*arguments, **settings):
    command, settings = [sys.executable, *arguments], os.environ | {"OMP_NUM_THREADS": "1", **settings}
    ended = subprocess.run(command, cwd=ROOT, env=settings, timeout=300, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-8000:]
    return ended.stdout


@pytest.mark.slow
def test_ids_frames_and_pixels_are_the_processors_own(tmp_path):
    """In a process of its own, since transformers looks for torchvision only once."""
    if not hf.utils.is_torchvision_available():
        shutil.copy(ROOT / "tests" / "models" / "torchvision_stand_in.py", tmp_path / "torchvision.py")
        (tmp_path / "torchvision-0.29.0.dist-info").mkdir()
        (tmp_path / "torchvision-0.29.0.dist-info" / "METADATA").write_text("Name: torchvision\nVersion: 0.29.0\n")
    script = f"import {__name__} as this; this.compare_all()"
    assert run_python("-c", script, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}").count("is equal") == 30


def compare_all():
    rated = [(7, 3, Video(fps=2)), (91, "30000/1001", Video(fps=2)), (400, 2, Video(fps=0.3))]
    for name in NAMES:
        for case in (31, 10, None), (7, 3, None), *rated:
            print(name, *case, file=sys.stderr)
            compare_with_processor(name, *case)
            print("It is equal.")


def compare_with_processor(name, count, rate, options):
    processor, sample = parts(name).processor, captioned(count, rate)
    ours = kit.batch_of(task_of(name, 10**6, video=options, pack=False), [sample])

    video = StoredVideo(sample["mp4"])
    given = {"do_sample_frames": True, "fps": options.fps} if options else {}
    if name == "internvl" and options:  # Its `fps` does not reach its sampler.
        given = {"do_sample_frames": True, "num_frames": int(video.duration * options.fps)}
    question = [{"type": "video"}, {"type": "text", "text": "Describe the video."}]
    if name == "smolvlm":  # As its `apply_chat_template` has it.
        given["do_sample_frames"], question[0] = True, {"type": "text", "text": "<video>"}
    turns = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": [{"type": "text", "text": "It counts."}]},
    ]
    text = processor.tokenizer.apply_chat_template(turns, chat_template=processor.chat_template, tokenize=False)
    frames, metadata = video.frames()[0], VideoMetadata(count, video.fps, duration=video.duration)
    theirs = processor(text=[text], videos=[frames], video_metadata=[metadata], return_tensors="pt", **given)

    for key, value in theirs.items():
        if key.startswith("pixel_values"):
            assert ours[key].shape == value.shape
            assert (ours[key] - value).abs().mean() < 0.06
        elif torch.is_tensor(value) and key != "pixel_attention_mask":
            torch.testing.assert_close(ours[key], value)
    [used] = processor.video_processor([frames], video_metadata=[metadata], return_metadata=True, **given)[
        "video_metadata"
    ]
    assert shown(ours)[0][0] == list(map(int, range(count) if used.frames_indices is None else used.frames_indices))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_packed_logits_are_those_of_each_sample_alone(name):
    task, model = task_of(name, video=SOME), parts(name).model()
    samples = [captioned(), kit.plain(), talk(), {"__key__": "text", "txt": "Only words."}, captioned(300, 10, "long")]
    packed = kit.batch_of(task, samples[:3], samples[3:])
    assert "position_ids" in packed
    with torch.no_grad():
        logits = model(**packed).logits
        placed = [(row, one) for row, ones in enumerate(packed.rows) for one in ones]
        for sample, (row, one) in zip(samples, placed, strict=True):
            alone = kit.batch_of(task_of(name, video=SOME, pack=False), [sample])
            assert "position_ids" not in alone  # The model works out its own.
            torch.testing.assert_close(logits[row, one.start : one.end], model(**alone).logits[0], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_each_frame_is_the_one_that_its_time_names_at_a_variable_rate(name):
    batch = kit.batch_of(
        task_of(name, video=SOME), [{"__key__": "a", "mp4": clip(times=UNEVEN, rotation=90), "txt": "It."}]
    )
    [(numbers, times)] = shown(batch)
    assert len(numbers) == 6
    np.testing.assert_allclose(times, UNEVEN[numbers])
    text = parts(name).processor.tokenizer.decode(batch["input_ids"][0])
    if name == "qwen3":
        assert all(f"<{mean:.1f} seconds><|vision_start|>" in text for mean in np.reshape(times, (3, 2)).mean(1))
    if name == "smolvlm":
        assert "six frames from a 0:00:09 [H:MM:SS] video" in text
        assert [int(line[:2]) for line in text.split("Frame from 00:")[1:]] == list(map(int, times))
    [section] = first_rows([batch])
    assert "6 frames" in section.cards[0].note and section.cards[0].image


def test_frames_are_spread_over_time_and_not_over_their_numbers():
    times = [*np.arange(50) / 100, *range(1, 11)]
    batch = kit.batch_of(task_of("qwen3", video=SOME), [{"__key__": "a", "mp4": clip(times=times), "txt": "It."}])
    assert shown(batch)[0][1] == (0, 2, 4, 6, 8, 10)


@pytest.mark.parametrize("name", NAMES)
def test_lengths_are_known_without_decoding(name, monkeypatch):
    sample = captioned()
    sample["mp4.json"] = StoredVideo(sample["mp4"]).timeline.to_json()
    task = task_of(name, video=SOME)
    with monkeypatch.context() as patch:
        patch.setattr("wdspipe.media.video_reading.opened", None)
        item = task.prepare(sample, np.random.default_rng(0))
    assert task.length(item) == kit.batch_of(task, [sample])["input_ids"].shape[1]


@pytest.mark.parametrize("name", NAMES)
def test_a_video_that_is_too_long_gives_way_to_its_answer(name):
    answer, rng = "It counts, and goes on counting. " * 4 + "The end.", np.random.default_rng(0)
    sample, options = captioned(300, 10, text=answer), Video(fps=5)
    whole = task_of(name, 10**6, video=options).prepare(sample, rng)
    assert not whole.notes
    for room in len(whole.ids), len(whole.ids) - 1, len(whole.ids) // 2, 400:
        task = task_of(name, room, video=options)
        item = task.prepare(sample, rng)
        assert room * 0.6 < len(item.ids) <= room
        assert bool(item.notes) == (room < len(whole.ids))
        assert set(item.notes) <= {"video gave up frames", "video gave up pixels"}
    batch = kit.batch_of(task, [sample])
    assert answer in parts(name).processor.tokenizer.decode(batch["labels"][batch["labels"] >= 0])
    assert shown(batch)[0][1][-1] > 15


def test_exact_frames_are_pillows_and_only_those_count_for_the_limit(monkeypatch):
    sample = {"__key__": "a", "mp4": clip(6, size=(640, 480)), "txt": "It."}
    full, task = StoredVideo(sample["mp4"]).frames()[0], task_of("internvl", exact=True)
    monkeypatch.setenv("WDSPIPE_MAX_LOADED_PIXELS", str(2 * 640 * 480))
    batch = kit.batch_of(task, [sample])
    [frames] = batch.videos.frames(batch)
    expected = [Image.fromarray(one).resize(frames.shape[2:0:-1], Image.Resampling.BICUBIC) for one in full]
    assert np.array_equal(frames, np.stack(expected))


def test_max_patches_bounds_a_video_too():
    item = task_of("internvl", max_patches=5).prepare(captioned(), np.random.default_rng(0))
    assert (item.images[0].tiling.patches, dict(item.notes)) == (5, {"video gave up frames": 1})


@pytest.mark.parametrize("name", NAMES)
def test_text_cannot_forge_a_video(name):
    token = parts(name).processor.video_token
    batch = kit.batch_of(task_of(name, video=SOME), [captioned(text=f"A {token} tag.")])
    assert len(shown(batch)) == 1
    assert token in parts(name).processor.tokenizer.decode(batch["labels"][batch["labels"] >= 0])


@pytest.mark.parametrize("name", NAMES)
def test_every_batch_of_a_job_of_ranks_runs_the_tower_as_often(name):
    task, model, calls = task_of(name, video=SOME), parts(name).model(), []
    tower = model.get_encoder("image")
    tower.register_forward_hook(lambda *_: calls.append(1))
    counts = set()
    for samples in [captioned()], [kit.plain()], [{"txt": "Only words."}], [talk()]:
        rows = [[task.load(task.prepare(sample, np.random.default_rng(0))) for sample in samples]]
        with torch.no_grad():
            expected = model(**task.finish(task.collate(rows))).loss
            calls.clear()
            torch.testing.assert_close(model(**task.finish(task.collate_with_decoys(rows))).loss, expected)
        counts.add(len(calls))
    assert counts == {1 if name in ("smolvlm", "internvl") else 2}


@pytest.mark.slow
def test_a_rank_without_a_video_keeps_fsdp_in_step(tmp_path):
    """The shard is another program's, so no listing says that it has videos."""
    samples = [captioned(10, key="clip0"), kit.plain("image0"), {"__key__": "text", "txt": "Words."}]
    samples += [captioned(20, key="clip1"), captioned(10, key="clip2")]
    (tmp_path / "shards").mkdir()
    (kit.write_shards(tmp_path / "ours", samples, 5) / "shard-000000.tar").rename(tmp_path / "shards" / "0.tar")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run_python("-m", "tests.models.video_ranks_script", tmp_path, GLOO_SOCKET_IFNAME=loopback)
    steps = zip(*(json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)), strict=True)
    assert [sorted(a + b) for a, b in steps] == [["clip0", "image0"], ["clip1", "text"], ["clip2"]]


@pytest.mark.parametrize("name", ["qwen2.5", "smolvlm", "onevision"])
def test_a_loader_packs_videos_with_images_and_counts_the_bad(name, tmp_path):
    samples = [captioned(count, key=f"clip{count}") for count in (10, 20, 40, 50, 60)]
    samples += [kit.plain(f"image{number}") for number in range(4)]
    samples += [captioned(key=key) | {"mp4": data} for key, data in (("cut", cached_clip(60, 10)[:-9]), ("empty", b""))]
    task, model = task_of(name, video=SOME), parts(name).model()
    loader = wdspipe.Loader(kit.write_shards(tmp_path / "set", samples, 20), task, batch_size=2, num_workers=0)
    batches = list(loader)
    assert sorted(key for batch in batches for key in batch.sample_keys) == sorted(
        one["__key__"] for one in samples[:9]
    )
    assert any({one.key[:4] for one in row} == {"clip", "imag"} for batch in batches for row in batch.rows)
    assert loader.stats()["skipped"] == {"unreadable video": 2}
    assert all(model(**batch).loss.isfinite() for batch in batches)


@pytest.mark.parametrize("name", NAMES)
def test_videos_images_and_decoys_become_the_same_floats_on_a_device(name, tmp_path, monkeypatch):
    def batches(**options):
        return list(wdspipe.Loader(shards, task, batch_size=1, rank=0, world_size=2, shuffle=False, **options))

    samples = [captioned(key=f"clip{at}") for at in range(2)] + [talk() | {"__key__": f"talk{at}"} for at in range(2)]
    shards = kit.write_shards(tmp_path / "set", samples)
    task = task_of(name, video=SOME, pack=False)
    expected, shapes = batches(), batches(device="meta")
    for module in "memory", "normalization":  # Torch then makes the floats, as it does on a GPU.
        monkeypatch.setattr(f"wdspipe.media.{module}.is_for_numpy", lambda tensor: False)
    assert len(expected) == 2
    for usual, meta, found in zip(expected, shapes, batches(device="cpu"), strict=True):
        torch.testing.assert_close(dict(found), dict(usual))
        assert all(meta[key].is_meta and meta[key].shape == value.shape for key, value in usual.items())


def test_a_loader_asks_for_a_decoy_video_only_if_its_data_has_videos(tmp_path):
    for sample, expected in (kit.plain(), False), (captioned(), True):
        task = task_of("qwen2")
        wdspipe.Loader(kit.write_shards(tmp_path / str(expected), [sample]), task, batch_size=1, num_workers=0)
        batch = task.collate_with_decoys([[task.load(task.trial())]])
        assert ("pixel_values_videos" in batch) == expected


def test_video2dataset_shards_load_as_they_are(data):
    task = task_of("qwen3", 2048, video=Video(max_frames=4))
    loader = wdspipe.Loader(data / "shards-video2dataset", task, batch_size=1, num_workers=0)
    assert sum(len(batch["video_grid_thw"]) for batch in islice(loader, 6)) == 3
    assert loader.stats()["skipped"] == {"unreadable video": 3}


def test_a_pair_takes_the_settings_that_are_saved_beside_its_tokenizer(tmp_path):
    processor, config = parts("qwen3")
    processor.tokenizer.save_pretrained(tmp_path)
    saved = {"fps": 1, "size": {"shortest_edge": 1024, "longest_edge": 6 * 32 * 64}}
    (tmp_path / "video_preprocessor_config.json").write_text(json.dumps(saved))
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.chat_template = processor.chat_template
    batch = kit.batch_of(ModelInputs((tokenizer, processor.image_processor), 512, model=config), [captioned()])
    assert batch["video_grid_thw"].tolist() == [[3, 2, 2]]


def test_other_models_refuse_videos_by_name():
    with pytest.raises(wdspipe.BadSample, match="only for Qwen2-VL"):
        kit.task_of("llava").prepare(captioned(), np.random.default_rng(0))
    with pytest.raises(wdspipe.UsageError, match="only for Qwen2-VL"):
        kit.task_of("idefics3", video=SOME)
    with pytest.raises(wdspipe.UsageError, match="video must be a"):
        kit.task_of("qwen2", video={"fps": 2})
