import csv
import gc
import io
import json
import shutil
import tarfile

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import wdspipe
from tests.clips import clip, numbered, numbers_of
from tests.curate.kit import run
from wdspipe.convert import convert
from wdspipe.convert.staging import Stage
from wdspipe.media import video_reading, video_writing

CLIP = clip()
TURNS = [{"role": "user", "content": "<video>\nWhat happens?"}, {"role": "assistant", "content": "It counts."}]


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "source").mkdir()
    (folder / "a.mp4").write_bytes(CLIP)
    return folder


def converted(source, **options):
    out = source.parent / "out" if source.is_dir() else source.parent.parent / "out"
    report = convert(source, out, workers=0, overwrite=True, **options)
    return list(wdspipe.read(out)), report


def rows_of(source, *rows, **options):
    (source / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return converted(source / "rows.jsonl", **options)


def shown(video):
    frames, times = video.frames()
    assert numbers_of(frames) == np.rint(times * 10).tolist()
    return numbers_of(frames)


def types(sample):
    return [part["type"] for part in sample.messages[0]["content"]]


def test_a_folder_passes_its_videos_through_with_their_timelines(source):
    (source / "a.txt").write_text("It counts.")
    (source / "b.webm").write_bytes(clip(20, form="webm", codec="libvpx", options={}))
    (source / "b.json").write_text('{"caption": "So does this.", "score": 3}')
    (first, second), report = converted(source)
    assert [name for name in first if name[0] != "_"] == ["mp4.json", "txt", "json", "mp4"]
    assert (first.kind, first.caption, first["mp4"], first.fields) == (
        "caption",
        "It counts.",
        CLIP,
        {"video": "a.mp4"},
    )
    assert (second.caption, second.fields["score"], shown(second.videos[0])) == ("So does this.", 3, list(range(20)))
    assert not (report.unused or first.images or first.problems)
    assert report.first_samples[0]["videos"] == ["6 s, 60 frames of 96 x 64, 10 a second"]


def test_among_images_only_a_described_video_counts(source):
    Image.fromarray(numbered(1)).save(source / "photo.jpg")
    (source / "photo.txt").write_text("A photo.")
    assert [len(sample.videos) for sample in converted(source)[0]] == [0]
    (source / "a.txt").write_text("A video.")
    assert [(len(sample.videos), len(sample.images)) for sample in converted(source)[0]] == [(1, 0), (0, 1)]


def test_folders_of_classes(source):
    for name in "walk", "run":
        (source / name).mkdir()
        (source / name / "x.mp4").write_bytes(CLIP)
    (source / "a.mp4").unlink()
    assert [(one.label, one.fields["class"], len(one.videos)) for one in converted(source)[0]] == [
        (0, "run", 1),
        (1, "walk", 1),
    ]


@pytest.mark.parametrize(
    ("column", "name", "options"),
    [
        *((column, "a.mp4", {}) for column in ("video", "video_path", "file_name", "clip")),
        ("video_id", "a", {"image_column": "video_id"}),
    ],
)
@pytest.mark.parametrize("bounds", [("start", "end"), ("start_time", "end_time")])
def test_a_table_of_clips_stores_each_clip_alone(source, column, name, options, bounds):
    with (source / "metadata.csv").open("w") as file:
        rows = [[name, 1.5, 2, "One."], [name, "00:00:04", "0:05.5", "Two."], [name, "", "", "All."], [name, 7, 9, "x"]]
        csv.writer(file).writerows([[column, *bounds, "caption"], *rows])
    samples, report = converted(source, captions="list", **options)
    assert [shown(one.videos[0]) for one in samples] == [list(range(15, 20)), list(range(40, 55)), list(range(60))]
    assert [one.captions for one in samples] == [["One."], ["Two."], ["All."]]
    assert len(samples[0]["mp4"]) < len(CLIP) / 2
    assert report.rejected == {"bad clip": 1}


def test_a_table_may_mix_images_and_videos(source):
    Image.fromarray(numbered(1)).save(source / "photo.jpg")
    rows = {"image": "photo.jpg", "caption": "A photo."}, {"video": "a.mp4", "caption": "A video."}
    samples, report = rows_of(source, *rows, {"video": "gone.mp4", "caption": "Lost."}, {"caption": "Neither."})
    assert [(len(sample.images), len(sample.videos)) for sample in samples] == [(1, 0), (0, 1)]
    assert report.rejected == {"missing video": 2}


@pytest.mark.parametrize("form", ["zip", "gztar"])
@pytest.mark.parametrize("is_named", [True, False])
def test_videos_and_frames_inside_archives(source, tmp_path, form, is_named):
    for number in range(3):
        Image.fromarray(numbered(number)).save(source / f"{number}.png")
    (folder := tmp_path / "packed").mkdir()
    archive = shutil.make_archive(str(folder / "videos"), form, source)
    options = {"images": [archive]} if is_named else {}
    rows = [{"video": "a.mp4", "start": 1, "end": 1.3}, {"video": "gone.mp4"}, {"video": "a"}]
    (clipped, whole), report = rows_of(folder, *(row | {"caption": "It counts."} for row in rows), **options)
    assert (shown(clipped.videos[0]), whole["mp4"], whole.fields["video"]) == ([10, 11, 12], CLIP, "a")
    assert sum(report.rejected.values()) == 1
    rows = [{"videos": ["a.mp4"]}, {"videos": [["0.png", "1.png", "2.png"]], "fps": 10}]
    (whole, frames), _ = rows_of(folder, *(row | {"messages": TURNS} for row in rows), **options)
    assert (whole["mp4"], shown(frames.videos[0])) == (CLIP, [0, 1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("column", ["video", "clip"])
@pytest.mark.parametrize("is_parquet", [True, False])
def test_the_video_feature_of_hugging_face(source, tmp_path, column, is_parquet):
    import datasets

    features = datasets.Features({column: datasets.Video(), "caption": datasets.Value("string")})
    rows = {column: [{"bytes": CLIP, "path": "a.mp4"}] * 2, "caption": ["It counts.", "Again."]}
    table, folder = datasets.Dataset.from_dict(rows, features), tmp_path / "hub"
    table.to_parquet(folder / "train.parquet") if is_parquet else table.save_to_disk(folder)
    found = [converted(folder)[0], *([list(wdspipe.read(folder / "train.parquet"))] if is_parquet else [])]
    for samples in found:
        assert [(sample.caption, sample.problems) for sample in samples] == [("It counts.", []), ("Again.", [])]
        assert [[video.data for video in sample.videos] for sample in samples] == [[CLIP], [CLIP]]


def test_videos_inside_parquet(source):
    table = {"video": [{"bytes": CLIP, "path": "x.mp4"}], "question": ["What happens?"], "answer": ["It counts."]}
    pq.write_table(pa.table(table), source / "rows.parquet")
    [sample], _ = converted(source / "rows.parquet")
    assert (sample["mp4"], types(sample), sample.answers) == (CLIP, ["video", "text"], ["It counts."])
    assert len(sample["json"]) < 1000


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TURNS, "videos": ["a.mp4"]},
        {"messages": [{**TURNS[0], "content": "What happens?"}, TURNS[1]], "video": "a.mp4"},
        {"conversations": [{"from": "human", "value": "<image>\nWhat happens?"}, TURNS[1]], "video": "a.mp4"},
        {
            "messages": [
                {**TURNS[0], "content": [{"type": "video", "video": "file://a.mp4", "fps": 1}, "What?"]},
                TURNS[1],
            ]
        },
        {"messages": [{**TURNS[0], "content": [{"type": "video"}, "What?"]}, TURNS[1]], "videos": ["a.mp4"]},
        {"question": "What happens?", "answer": "It counts.", "video": "a.mp4"},
    ],
)
def test_conversations_in_each_dialect(source, row):
    [sample], report = rows_of(source, row)
    assert (types(sample), sample["mp4"], sample.images) == (["video", "text"], CLIP, [])
    assert sample.text.startswith("user: <video>")
    again = sample.replace(messages=sample.messages)
    assert (again.messages, again.videos) == (sample.messages, sample.videos)
    assert not (sample.problems or report.rejected)


def test_several_videos_and_an_image_keep_their_places(source):
    Image.fromarray(numbered(1)).save(source / "photo.jpg")
    parts = [
        {"type": "video", "video": "a.mp4", "video_start": 3, "video_end": 3.3},
        {"type": "image", "image": "photo.jpg"},
        {"type": "video", "video": "a.mp4", "video_end": 0.2},
    ]
    [sample], _ = rows_of(source, {"messages": [{"role": "user", "content": [*parts, "Which?"]}, TURNS[1]]})
    assert types(sample) == ["video", "image", "video", "text"]
    assert list(map(shown, sample.videos)) == [[30, 31, 32], [0, 1]]


def test_a_start_and_an_end_beside_turns_may_be_the_answer(source):
    [sample], report = rows_of(source, {"messages": TURNS, "video": "a.mp4", "start": 1, "end": 2})
    assert sample["mp4"] == CLIP
    assert any("video_start" in note for note in report.notes)


def test_lists_of_frames_need_a_rate(source):
    names = [f"{number}.png" for number in range(5)]
    for number, name in enumerate(names):
        Image.fromarray(numbered(number)).save(source / name)
    rows = [{"messages": TURNS, "videos": [names], "fps": 10}, {"messages": TURNS, "video": names}]
    samples, report = rows_of(source, *rows)
    assert (shown(samples[0].videos[0]), samples[0].images) == ([0, 1, 2, 3, 4], [])
    assert report.rejected == {"frames without a rate": 1}
    thinned, stated = (sample.videos[0] for sample in rows_of(source, *rows, video_fps=5)[0])
    assert shown(thinned) == [0, 2, 4]
    assert (numbers_of(stated.frames()[0]), stated.duration) == ([0, 1, 2, 3, 4], 1)


def test_the_cheap_form_is_upright_and_keeps_true_times(source):
    (source / "a.mp4").write_bytes(clip(57, rotation=90))
    rows = {"video": "a.mp4", "caption": "All."}, {"video": "a.mp4", "caption": "Some.", "start": 2.2, "end": 4}
    whole, part = (sample.videos[0] for sample in rows_of(source, *rows, video_fps=2, resize=32)[0])
    assert (whole.size, whole.fps, whole.duration) == ((48, 32), 2, pytest.approx(5.7))
    assert (shown(whole), shown(part)) == (list(range(0, 57, 5)), [22, 27, 32, 37])

    (source.parent / "out").rename(source.parent / "first")
    again, _ = converted(source.parent / "first")
    assert [sample.videos[0] for sample in again] == [whole, part]
    assert shown(converted(source.parent / "first", video_fps=1)[0][1].videos[0]) == [22, 32]


def test_what_cannot_be_used_is_rejected_by_name(source):
    (source / "cut.mp4").write_bytes(CLIP[:-500])
    (source / "empty.mp4").touch()
    (source / "list.mp4").write_text("ffconcat version 1.0\nfile 'a.mp4'\n")
    rows = [{"messages": TURNS, "video": name} for name in ("a.mp4", "cut.mp4", "empty.mp4", "list.mp4", "../a.mp4")]
    rows += [{"messages": TURNS}, {"messages": TURNS, "videos": ["a.mp4"] * 2}, rows[0] | {"audio": "a.wav"}]
    samples, report = rows_of(source, *rows)
    assert len(samples) == 1
    assert report.rejected == {
        "unreadable video": 3,
        "path outside the video folder": 1,
        "video": 1,
        "bad conversation": 1,
        "sound": 1,
    }


def test_clips_of_one_video_share_a_side_and_are_no_duplicates(source):
    rows = [{"video": "a.mp4", "caption": "The same.", "start": start, "end": start + 1} for start in (0, 1, 2, 3, 3)]
    (source / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    report = convert(source / "rows.jsonl", source.parent / "out", workers=0, dedupe=True, eval_mod=2)
    assert sorted(report.sides.values())[-1] == report.samples == 4


def test_a_transform_sees_the_video(source):
    def timed(sample, rng):
        return sample.replace(caption=f"{sample.videos[0].duration:g} seconds")

    [sample], _ = rows_of(source, {"video": "a.mp4", "caption": "It counts."}, transform=timed)
    assert (sample.caption, list(sample)[-1], sample["mp4"]) == ("6 seconds", "mp4", CLIP)


def test_video2dataset_shards_convert_and_read_as_they_are(data, tmp_path):
    tar = data / "shards-video2dataset" / "return_all_test.tar"
    report = convert(tar, tmp_path / "out", workers=0)
    assert (report.samples, report.rejected) == (3, {"unreadable video": 3})
    foreign = {sample.key: sample for sample in wdspipe.read(tar)}
    with tarfile.open(tar) as archive:
        for sample in wdspipe.read(tmp_path / "out"):
            assert sample["mp4"] == archive.extractfile(f"{sample.key}.mp4").read()
            assert (sample.caption, sample.problems) == (foreign[sample.key].caption, [])
            for ours, theirs in zip(*(one.videos[0].frames(1) for one in (sample, foreign[sample.key])), strict=True):
                assert np.array_equal(ours, theirs)


def test_a_real_table(data, tmp_path):
    convert(data / "video-captions", tmp_path / "out", workers=0)
    [sample] = wdspipe.read(tmp_path / "out")
    assert sample.caption.startswith("A woman is smiling")
    assert (sample.videos[0].size, len(sample.videos[0].times)) == ((352, 640), 81)


@pytest.mark.parametrize("size", [(96, 64), (720, 400)], ids=["H.264", "stills"])
@pytest.mark.parametrize(("tags", "kept"), [("colorprim=bt2020:transfer=smpte2084", (9, 16)), ("bframes=0", (1, 1))])
def test_the_cheap_form_of_hdr_is_not_tagged_as_ordinary_light(source, tmp_path, size, tags, kept):
    (source / "a.mp4").write_bytes(clip(6, size=size, options={"x264-params": tags, "preset": "ultrafast"}))
    (source / "a.txt").write_text("It counts.")
    convert(source, tmp_path / "out", workers=0, video_fps=2)
    (video,) = next(iter(wdspipe.read(tmp_path / "out"))).videos
    with av.open(io.BytesIO(video.data)) as container:
        decoder = container.streams[0].codec_context
        assert (decoder.color_primaries, decoder.color_trc) == kept
    assert numbers_of(video.frames()[0]) == [0, 5]


@pytest.mark.parametrize("usual", ["jpg", "mp4"])
def test_a_set_of_images_and_videos_is_extracted_and_packed_again_whole(tmp_path, usual):
    Image.fromarray(numbered(1)).save(image := io.BytesIO(), "JPEG")
    media = {"jpg": {"jpg": image.getvalue()}, "mp4": {"mp4": CLIP}, "two": {"0.mp4": CLIP, "1.mp4": CLIP}}
    with wdspipe.Writer(tmp_path / "written") as writer:
        for name in [usual] * 4 + list(media):
            writer.write({**media[name], "txt": "It counts."})
    convert(tmp_path / "written", tmp_path / "set", workers=0)
    assert run("extract", tmp_path / "set", tmp_path / "files").status == 0
    convert(tmp_path / "files", tmp_path / "again", workers=0)
    before, after = ([sample | {"__url__": ""} for sample in wdspipe.read(tmp_path / n)] for n in ("set", "again"))
    assert len(after) == 7 and after == before


def test_a_clip_of_a_stream_without_true_keyframes_is_encoded_anew(source, tmp_path):
    (source / "a.mp4").write_bytes(clip(options={"x264-params": "intra-refresh=1:keyint=10:bframes=0"}))
    (source / "metadata.csv").write_text("video,caption,start,end\na.mp4,It counts.,2.1,2.5\n")
    convert(source, tmp_path / "out", workers=0)
    frames, times = next(iter(wdspipe.read(tmp_path / "out"))).videos[0].frames()
    assert (numbers_of(frames), times.tolist()) == ([21, 22, 23, 24], [2.1, 2.2, 2.3, 2.4])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"video_fps": 2}])
@pytest.mark.parametrize("form", ["mp4", "matroska"])
@pytest.mark.parametrize("gop", ["keyint=9", "keyint=9:open-gop=1", "keyint=999"])
def test_the_clips_of_a_long_video_cost_one_walk_and_their_own_packets(source, monkeypatch, gop, form, options):
    (source / "a.mp4").write_bytes(
        clip(240, 2, form=form, options={"x264-params": f"{gop}:bframes=3:b-adapt=0:scenecut=0"})
    )
    (source / "b.mp4").write_bytes(CLIP)
    starts, walked, packets = range(1, 118, 3), [], video_reading.packets
    for module in video_reading, video_writing:
        monkeypatch.setattr(module, "packets", lambda *given: (walked.append(1) or one for one in packets(*given)))
    rows = [[{"video": "a.mp4", "start": at, "end": at + 2}, {"video": "b.mp4", "end": 0.1}] for at in starts]
    samples, _ = rows_of(source, *(row | {"caption": "It counts."} for pair in rows for row in pair), **options)
    assert len(walked) < 300 + 40 * len(starts) or gop == "keyint=999"
    for at, sample in zip(starts, samples[::2], strict=True):
        frames, times = sample.videos[0].frames()
        assert numbers_of(frames) == (2 * times).tolist() == list(range(2 * at, 2 * at + 4))


@pytest.mark.slow
def test_the_cheap_form_has_the_same_bytes_every_time(source):
    (source / "a.mp4").write_bytes(clip(120, size=(150, 86)))
    rows = [{"video": "a.mp4", "caption": "It counts.", "start": at / 10, "end": at / 10 + 4} for at in range(80)]
    first, second = (rows_of(source, *rows, video_fps=2)[0] for _ in range(2))
    assert first == second


def test_a_chunk_is_freed_without_a_search_for_garbage(source):
    (source / "a.txt").write_text("It counts.")
    gc.collect()
    gc.disable()
    try:
        converted(source)
        assert not any(type(one) is Stage for one in gc.get_objects())
    finally:
        gc.enable()
