import contextlib
import io
import json
import os
import pickle
import random
import socket
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from PIL import Image

from tests.clips import OPEN_GOP, RED, cells_of, clip, numbered, numbers_of, trimmed
from wdspipe.errors import BadSample, UsageError
from wdspipe.media.timeline import Timeline
from wdspipe.media.video import StoredVideo
from wdspipe.media.video_containers import stated_length
from wdspipe.media.video_reading import decode
from wdspipe.media.video_writing import cut, encode, playable

EVEN = np.arange(60) / 10
UNEVEN = np.cumsum([0, *[0.02, 0.033, 0.25, 0.05] * 15])[:60].round(3)
NTSC = Fraction(30000, 1001)
HEVC = {"x265-params": "bframes=4:b-adapt=0:keyint=12:open-gop=1:log-level=none:pools=none"}


def with_wrong_count():
    data = bytearray(clip(form="avi", codec="mpeg4", options={"bf": "0", "qmax": "3"}))
    for at in data.index(b"avih") + 24, data.index(b"strh") + 40:
        data[at : at + 4] = (500).to_bytes(4, "little")
    return bytes(data)


# Each with the times of its frames, and the number that the first one shows.
FORMS = {
    "B-frames": (clip, EVEN, 0),
    "open groups": (lambda: clip(options=OPEN_GOP), EVEN, 0),
    "gradual refresh": (lambda: clip(options={"x264-params": "intra-refresh=1:keyint=10:bframes=0"}), EVEN, 0),
    "HEVC": (lambda: clip(codec="libx265", options=HEVC), EVEN, 0),
    "VP9": (lambda: clip(form="webm", codec="libvpx-vp9", options={"g": "12", "cpu-used": "8"}), EVEN, 0),
    "VP8": (lambda: clip(form="webm", codec="libvpx", options={"g": "12"}), EVEN, 0),
    "rounded times": (lambda: clip(rate=NTSC, form="matroska"), np.arange(60) / float(NTSC), 0),
    "variable rate": (lambda: clip(times=UNEVEN), UNEVEN, 0),
    "variable rate in Matroska": (lambda: clip(times=UNEVEN, form="matroska"), UNEVEN, 0),
    "edit list": (lambda: trimmed(clip(), 1.7), EVEN[:43], 17),
    "late start": (lambda: clip(times=EVEN + 7.3), EVEN, 0),
    "transport stream": (lambda: clip(times=EVEN + 100, form="mpegts"), EVEN, 0),
    "Blu-ray": (lambda: clip(form="mpegts", muxing={"mpegts_m2ts_mode": "1"}), EVEN, 0),
    "FLV": (lambda: clip(form="flv"), EVEN, 0),
    "live FLV": (lambda: clip(form="flv", muxing={"flvflags": "no_duration_filesize"}), EVEN, 0),
    "live Matroska": (lambda: clip(form="matroska", muxing={"live": "1"}), EVEN, 0),
    "fragments": (lambda: clip(muxing={"movflags": "frag_keyframe+empty_moov"}), EVEN, 0),
    "AVI with B-frames": (lambda: clip(form="avi"), EVEN, 0),
    "wrong count": (with_wrong_count, EVEN, 0),
    **{f"turned {turn}": (lambda turn=turn: clip(rotation=turn), EVEN, 0) for turn in (90, 180, 270)},
    **{f"mirrored {turn}": (lambda turn=turn: clip(rotation=turn, mirrored=True), EVEN, 0) for turn in (0, 90)},
}


@cache
def made(form):
    return FORMS[form][0]()


def reopened(data, timeline):
    return StoredVideo(data, Timeline.from_json(timeline.to_json()))


@pytest.mark.parametrize("form", FORMS)
def test_each_frame_is_the_one_that_its_time_names(form):
    _, times, first = FORMS[form]
    video = reopened(made(form), StoredVideo(made(form)).timeline)
    assert video.size == (96, 64)
    np.testing.assert_allclose(video.times, times, atol=1e-6)
    every, _ = video.frames()
    assert numbers_of(every) == list(range(first, first + len(times)))
    rng = np.random.default_rng(0)
    for numbers in [[one] for one in range(len(times))] + [rng.choice(len(times), n) for n in (2, 3, 5, 9, 20)]:
        assert np.array_equal(video.take(np.array(numbers), video.size), every[numbers])


@pytest.mark.parametrize("form", FORMS)
def test_the_cheap_form_keeps_times_and_stands_upright_for_any_reader(form):
    video = StoredVideo(made(form))
    frames, times = video.frames(fps=2, size=(48, 32))
    data, timeline = encode(frames, Timeline.of((48, 32), times, video.timeline.end))
    for copy in reopened(data, timeline), StoredVideo(data):
        np.testing.assert_allclose(copy.times, times, atol=2e-5)
        assert copy.duration == pytest.approx(video.duration, abs=1e-3)
        assert numbers_of(copy.frames()[0]) == numbers_of(frames)
    with av.open(io.BytesIO(data)) as container:
        frame = next(container.decode(video=0))
    assert (frame.colorspace, frame.color_range, frame.rotation) == (1, 1, 0)
    assert np.abs(cells_of(frame.to_ndarray(format="rgb24"))[3, 0] - RED).max() <= 8


@pytest.mark.parametrize(("rate", "codec"), [(2, "mjpeg"), (10, "h264")])
def test_large_frames_far_apart_are_stills_that_any_reader_takes(rate, codec):
    size, times = (720, 400), 3 + np.arange(8) / rate
    data, timeline = encode([numbered(n, size) for n in range(8)], Timeline.of(size, times, 3 + 8 / rate))
    video = reopened(data, timeline)
    with av.open(io.BytesIO(data)) as container:
        assert container.streams[0].codec_context.name == codec
        plain = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    clipped = reopened(*cut(data, timeline.between(times[2], times[5])))
    for frames in plain, video.frames()[0], video.frames(size=(90, 50))[0], StoredVideo(data).frames(size=64)[0]:
        assert numbers_of(frames) == list(range(8))
        assert np.abs(cells_of(frames[0])[3, 0] - RED).max() <= 5
    assert np.array_equal(clipped.frames(size=50)[0], video.frames(size=50)[0][2:5])
    played = playable(data, timeline)
    assert (b"avc1" in played, numbers_of(StoredVideo(played).frames()[0])) == (True, list(range(8)))


@pytest.mark.parametrize("size", [(96, 64), (720, 400)], ids=["H.264", "stills"])
def test_grey_stays_grey_in_the_cheap_form(size):
    greys = [np.full((*size[::-1], 3), level, np.uint8) for level in (20, 77, 128, 235)]
    frames, _ = reopened(*encode(greys, Timeline.of(size, np.arange(4.0), 4))).frames()
    assert not np.ptp(frames, axis=-1).any()


@pytest.mark.parametrize(
    "form", [form for form in FORMS if form not in ("VP8", "AVI with B-frames", "gradual refresh")]
)
def test_a_clip_is_cut_without_changing_a_pixel_or_a_time(form):
    video = StoredVideo(made(form))
    every, times = video.frames()
    for first, stop in (0, 3), (9, 10), (17, 31), (29, len(times)):
        span = video.timeline.between(times[first], times[stop] if stop < len(times) else 1000)
        data, timeline = cut(video.data, span)
        frames, own_times = reopened(data, timeline).frames()
        assert np.array_equal(frames, every[first:stop])
        np.testing.assert_allclose(own_times, times[first:stop], atol=1e-6)
        assert np.array_equal(StoredVideo(data).frames()[0][0], every[first])
        assert stop - first > 3 or len(data) < len(video.data)


def test_frames_by_rate_count_and_size():
    video = StoredVideo(made("B-frames"))
    assert (video.duration, video.fps) == (6, 10)
    frames, times = video.frames(fps=2, size=32)
    assert (frames.shape, frames.dtype) == ((12, 32, 48, 3), np.uint8)
    assert numbers_of(frames) == list(range(0, 60, 5))
    assert times.tolist() == [n / 2 for n in range(12)]
    assert numbers_of(video.frames(max_frames=3)[0]) == [0, 30, 59]
    assert len(video.frames(fps=100)[0]) == 60
    assert numbers_of([np.asarray(pickle.loads(pickle.dumps(video)).thumbnail(48))]) == [30]
    for wrong in {"fps": 0}, {"fps": float("nan")}, {"max_frames": 0}, {"size": (1, 0)}, {"size": "big"}:
        with pytest.raises(UsageError):
            video.frames(**wrong)


@pytest.mark.slow
def test_real_clips_give_the_frames_that_decoding_all_of_them_gives(data):
    paths = sorted(path for path in (data / "video-codecs").iterdir() if path.name != "LICENSE")
    assert len(paths) == 15
    for path in paths:
        video = StoredVideo(path.read_bytes())
        with av.open(path) as container:
            plain = [frame for frame, _ in zip(container.decode(video=0), range(400), strict=False)]
        assert len(video.times) == (21_766 if path.name.startswith("long") else len(plain)), path.name
        np.testing.assert_allclose(video.times[:400], [frame.time - plain[0].time for frame in plain], atol=0.0011)
        numbers = np.linspace(0, len(plain) - 1, 4).astype(int)
        for number, frame in zip(numbers, video.take(numbers, video.size), strict=True):
            expected = np.rot90(plain[number].to_ndarray(format="rgb24"), plain[number].rotation // 90)
            expected = expected[:, ::-1] if "reflect" in path.name else expected
            assert np.abs(frame.astype(int) - expected).mean() < 1.5, path.name


def damaged():
    data = bytearray(clip(size=(320, 240)))
    with av.open(io.BytesIO(data)) as container:
        key = [packet for packet in container.demux() if packet.is_keyframe][2]
    data[key.pos + key.size // 2 : key.pos + key.size] = bytes(key.size - key.size // 2)
    return bytes(data)


def jpeg():
    Image.fromarray(numbered(1)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (bytes, "empty"),
        (jpeg, "not a file of MP4"),
        (lambda: random.Random(0).randbytes(5000), "not a file of MP4"),
        (damaged, "damaged|decoded"),
        *[
            (lambda form=form: made(form)[: len(made(form)) * 3 // 4], "cut")
            for form in ("B-frames", "VP9", "rounded times", "wrong count")
        ],
    ],
)
def test_a_bad_file_is_a_bad_sample(make, words):
    with pytest.raises(BadSample, match=f"unreadable video.*({words})"):
        StoredVideo(make()).frames()


@pytest.mark.parametrize("form", [form for form in FORMS if not form.startswith(("turned", "mirrored"))])
def test_a_file_that_ends_inside_a_frame_is_never_a_shorter_video(form):
    data = made(form)
    with av.open(io.BytesIO(data)) as container:
        ends = [packet.pos + packet.size // 2 + 5 for packet in container.demux() if packet.size]
    for end in ends[1::3]:
        with pytest.raises(BadSample, match="is cut"):
            _ = StoredVideo(data[:end]).timeline


def test_a_cut_between_pieces_shows_by_the_stated_length_or_by_the_last_frame():
    flv, stream = made("FLV"), clip(size=(1000, 700), form="mpegts", count=14)
    for data, within in (flv, 0), (stream, 188):
        with av.open(io.BytesIO(data)) as container:
            key = [packet for packet in container.demux() if packet.is_keyframe][1]
        assert within < key.size
        with pytest.raises(BadSample, match=r"is cut|damaged"):
            _ = StoredVideo(data[: key.pos + within]).timeline


@pytest.mark.parametrize("form", ["B-frames", "VP9", "wrong count", "FLV", "transport stream"])
@pytest.mark.parametrize("notes", [b"\n", bytes(300), b"Notes of a camera"])
def test_what_follows_a_whole_file_is_no_cut(form, notes):
    assert len(StoredVideo(made(form) + notes).times) == 60


@pytest.mark.parametrize("form", ["B-frames", "VP9", "rounded times", "wrong count", "FLV"])
def test_nothing_that_follows_the_stated_length_is_taken_for_a_cut_piece(form):
    assert all(stated_length(data := made(form) + bytes([first]) + b"notes") <= len(data) for first in range(256))


@pytest.mark.parametrize(
    "form", ["B-frames", "VP9", "fragments", "FLV", "live Matroska", "AVI with B-frames", "transport stream"]
)
def test_altered_files_raise_nothing_else(form):
    rng = random.Random(1)
    for _ in range(40):
        data = bytearray(made(form))
        for _ in range(4):
            data[rng.randrange(len(data))] = rng.randrange(256)
        with contextlib.suppress(BadSample):
            frames, times = StoredVideo(bytes(data[: rng.choice([None, rng.randrange(len(data))])])).frames(fps=1)
            assert len(frames) == len(times) > 0


def test_a_playlist_opens_no_other_file_or_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(made("transport stream"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for target in "other.ts", os.path.abspath("other.ts"), f"http://127.0.0.1:{server.getsockname()[1]}/a.ts":
            for playlist in (
                f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:6,\n{target}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile '{target}'\n",
            ):
                with pytest.raises(BadSample, match="not a file of MP4"):
                    StoredVideo(playlist.encode()).frames()
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(("name", "limit"), [("VIDEO_FRAMES", 59), ("FRAME_PIXELS", 6000), ("LOADED_PIXELS", 300_000)])
def test_limits_are_refused_by_name(monkeypatch, name, limit):
    data = made("B-frames")
    monkeypatch.setenv(f"WDSPIPE_MAX_{name}", str(limit))
    with pytest.raises(BadSample, match=f"video too large.*WDSPIPE_MAX_{name}"):
        StoredVideo(data).frames()


@pytest.mark.parametrize(
    "change", [{"frames": 0}, {"frames": 10**12}, {"rate": 0}, {"times": [1, 0]}, {"width": None}, {"version": 2}]
)
def test_a_faulty_timeline_is_a_bad_sample(change):
    stored = json.loads(StoredVideo(made("B-frames")).timeline.to_json())
    with pytest.raises(BadSample):
        Timeline.from_json(json.dumps(stored | change).encode())


def test_a_frame_that_the_file_lacks_is_never_replaced_by_another():
    video = StoredVideo(made("B-frames"))
    with pytest.raises(BadSample, match=r"frame at 0\.150 s"):
        list(decode(video.data, video.timeline, np.array([0.1, 0.15, 0.3]), video.size))


def test_a_title_that_is_not_utf8_does_not_cost_the_video():
    data = clip()
    assert b"VideoHandler" in data
    assert len(StoredVideo(data.replace(b"VideoHandler", b"Vid\xe9o\xff\xfendler")).frames()[1]) == 60
