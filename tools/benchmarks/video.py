"""Sixteen frames of a 720p clip, at 448 x 252, against transformers' PyAV reader and torchcodec; and a worker's memory.

The clips pan over photographs, with light noise: H.264 at 2.5 Mbit/s, with a keyframe every four seconds. Times are of
the CPU. wdspipe's are those of a whole `Loader` over converted shards, and the rivals read loose files. torchcodec
runs if it is installed.
"""

import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image
from transformers.video_utils import read_video_pyav

import wdspipe
from tools.benchmarks.harness import Bench, measure_python
from wdspipe.convert import convert

FRAMES, SIZE, SECONDS, RATE = 16, (448, 252), 30, 30
LARGE_BYTES, LARGE_VIDEOS = 200 * 10**6, 3


class Frames(wdspipe.Task):
    def prepare(self, sample: Any, rng: Any) -> Any:
        return sample.videos[0]

    def load(self, video: Any) -> Any:
        return video.frames(max_frames=FRAMES, size=SIZE)[0]

    def collate(self, rows: Any) -> Any:
        return [frames for [frames] in rows]


def run(bench: Bench) -> None:
    torch.set_num_threads(1)
    for title, b_frames in ("with B-frames", 3), ("without B-frames", 0):
        clip = _clip(bench, b_frames)
        runners = {"transformers, PyAV": lambda clip=clip: _by_transformers(clip)}
        if find_spec("torchcodec"):
            runners["torchcodec, one thread"] = lambda clip=clip: _by_torchcodec(clip)
        forms = {"wdspipe": {}}
        if b_frames:
            forms["wdspipe, --video-fps 2"] = {"video_fps": 2}
            forms["wdspipe, --video-fps 2 --resize 252"] = {"video_fps": 2, "resize": SIZE[1]}
        for number, (name, options) in enumerate(forms.items()):
            out = bench.scratch / f"{clip.parent.name}-shards-{number}"
            cost = _cpu(lambda: convert(clip.parent, out, workers=0, overwrite=True, **options))()  # noqa: B023
            bench.note(f"Converting a clip {title} for {name}, to {_megabytes(out):.1f} MB", cost, "CPU ms")
            runners[name] = _loading(out)
        for runner in runners.values():
            runner()  # Imports and first uses are not counted.
        bench.race(f"{FRAMES} frames of a clip {title}", "CPU ms", {name: _cpu(one) for name, one in runners.items()})

    small, large = _peak(bench.scratch / "video-3-shards-2"), _large_shards(bench)
    (unlisted := bench.scratch / "video-unlisted").mkdir(exist_ok=True)
    for tar in large.glob("*.tar"):
        (unlisted / tar.name).unlink(missing_ok=True)
        (unlisted / tar.name).hardlink_to(tar)
    ways = {"": large, ", without an index": unlisted, ", from a command": f"pipe:cat {large}/*.tar"}
    for way, shards in ways.items():
        title = f"Memory for loading videos of {LARGE_BYTES // 10**6} MB{way}, beyond that for small ones"
        bench.note(title, _peak(shards) - small, "MB")


def _cpu(action: Callable[[], object]) -> Callable[[], float]:
    def runner() -> float:
        start = time.process_time()
        action()
        return 1000 * (time.process_time() - start)

    return runner


def _loading(shards: Path) -> Callable[[], object]:
    batches = iter(wdspipe.Loader(shards, Frames(), batch_size=1, num_workers=0, resampled=True))
    return lambda: next(batches)


def _numbers(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, FRAMES).round().astype(int)


def _resized(frames: torch.Tensor) -> torch.Tensor:
    """As torchvision does it for the video processors."""
    return torch.nn.functional.interpolate(frames, SIZE[::-1], mode="bicubic", antialias=True)


def _by_transformers(clip: Path) -> torch.Tensor:
    frames, _ = read_video_pyav(str(clip), lambda metadata: _numbers(metadata.total_num_frames))
    return _resized(torch.from_numpy(frames).permute(0, 3, 1, 2))


def _by_torchcodec(clip: Path) -> torch.Tensor:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(clip, num_ffmpeg_threads=1)
    return _resized(decoder.get_frames_at(_numbers(len(decoder)).tolist()).data)


def _clip(bench: Bench, b_frames: int) -> Path:
    path = bench.scratch / f"video-{b_frames}" / "clip.mp4"
    if path.with_suffix(".txt").exists():
        return path
    path.parent.mkdir(exist_ok=True)
    photos = sorted((bench.data / "coco-tiny" / "train2017").iterdir())
    noise = np.random.default_rng(0).integers(0, 5, (1080 + 64, 1280), np.uint8)
    options = {"preset": "veryfast", "x264-params": f"bframes={b_frames}:keyint={4 * RATE}:bitrate=2500:cabac=1"}
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", RATE, options, width=1280, height=720)
        for number in range(SECONDS * RATE):
            scene, step = divmod(number, 5 * RATE)
            if not step:
                photo = np.asarray(Image.open(photos[scene]).convert("RGB").resize((1600, 900)))
            frame = av.VideoFrame.from_ndarray(photo[step : step + 720, 2 * step : 2 * step + 1280].copy())
            planes = frame.to_ndarray(format="yuv420p") + noise[number * 7 % 64 :][:1080]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        container.mux(stream.encode())
    path.with_suffix(".txt").write_text("Photographs pass by.")
    return path


def _large_shards(bench: Bench) -> Path:
    """The clip's packets, over and over."""
    folder, out = bench.scratch / "video-large", bench.scratch / "video-large-shards"
    if (out / "manifest.json").exists():
        return out
    folder.mkdir(exist_ok=True)
    clip = _clip(bench, 0)
    with av.open(folder / "long.mp4", "w") as container:
        for turn in range(round(LARGE_BYTES / clip.stat().st_size)):
            with av.open(clip) as source:
                stream = container.streams[0] if turn else container.add_stream_from_template(source.streams[0])
                for packet in islice(source.demux(), SECONDS * RATE):
                    packet.pts = packet.dts = packet.pts + round(turn * SECONDS / packet.time_base)
                    packet.stream = stream
                    container.mux(packet)
    (folder / "metadata.csv").write_text("video,caption\n" + "long.mp4,Photographs pass by.\n" * LARGE_VIDEOS)
    convert(folder, out, workers=0, overwrite=True)
    (folder / "long.mp4").unlink()
    return out


def _megabytes(shards: Path) -> float:
    return sum(path.stat().st_size for path in shards.glob("*.tar")) / 10**6


def _peak(shards: Path | str) -> float:
    """The most megabytes that a process ever holds while it does a worker's job."""
    return float(measure_python("-m", __name__, shards).printed)


if __name__ == "__main__":
    import sys

    for _ in wdspipe.Loader(sys.argv[1], Frames(), batch_size=1, num_workers=0):
        pass
    status = Path("/proc/self/status").read_text()
    print(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 10**6)
