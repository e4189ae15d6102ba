import io
import random
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import wdspipe
from tests.support import picture
from wdspipe.media import memory, rendering
from wdspipe.media.image import StoredImage
from wdspipe.media.transform import CLIP_MEAN, CLIP_STD, as_route

GEOMETRIES = [{}, {"crop": "center"}, {"crop": "random"}, {"letterbox": True}]


def rendered(images, content, seed=0):
    plan = images.plan(StoredImage(content), np.random.default_rng(seed))
    return plan.load().transpose(1, 2, 0), plan.view


@given(st.integers(40, 700), st.integers(40, 700), st.sampled_from(GEOMETRIES), st.booleans(), st.integers(0, 99))
def test_boxes_move_with_the_pixels(width, height, geometry, exact, seed):
    box = width // 3, height // 4, width * 3 // 5, height * 5 // 8
    image, buffer = Image.new("RGB", (width, height)), io.BytesIO()
    image.paste("white", box)
    image.save(buffer, "JPEG", quality=95)
    images = wdspipe.Images((48, 64), flip=True, mean=(0, 0, 0), exact=exact, **geometry)
    pixels, view = rendered(images, buffer.getvalue(), seed)
    x1, y1, x2, y2 = view.move(np.float32([box]) / np.float32([width, height] * 2))[0] * [64, 48, 64, 48]

    def covered(low, high, size):
        return np.clip(np.minimum(np.arange(size) + 1, high) - np.maximum(np.arange(size), low), 0, 1)

    expected = np.outer(covered(y1, y2, 48), covered(x1, x2, 64))
    assert pixels.shape == (48, 64, 3)
    assert np.abs(pixels[..., 0] / 255 - expected).max() < 0.4


@pytest.mark.slow
@pytest.mark.parametrize("simd", [True, False])
def test_the_default_is_close_to_pillow_and_exact_equals_it(data, simd, monkeypatch):
    if not simd:
        monkeypatch.setattr(rendering, "simd", None)
    decibels = []
    for path in sorted(data.glob("coco-tiny/val2017/*.jpg")):
        expected = np.asarray(Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC))
        assert np.array_equal(rendered(wdspipe.Images(224, exact=True), path.read_bytes())[0], expected)
        error = np.mean((rendered(wdspipe.Images(224), path.read_bytes())[0] - expected.astype(float)) ** 2)
        decibels.append(10 * np.log10(255**2 / max(error, 1e-6)))
    assert len(decibels) == 50 and np.median(decibels) >= 40


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (3000, 2)])
@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("exact", [False, True])
def test_odd_shapes_render(size, geometry, exact):
    pixels, _ = rendered(wdspipe.Images(224, exact=exact, **geometry), picture(size, (200, 200, 200)))
    assert pixels.shape == (224, 224, 3) and abs(int(pixels[111, 111, 0]) - 200) < 3


def test_it_is_callable_on_a_pil_image_and_normalises_as_clip_does():
    image = Image.new("RGB", (30, 20), (255, 0, 51))
    expected = (torch.tensor([1, 0, 0.2]) - torch.tensor(CLIP_MEAN)) / torch.tensor(CLIP_STD)
    result, raw = wdspipe.Images(8)(image), wdspipe.Images(8, dtype="uint8")(image)
    assert (result.shape, result.dtype, raw.dtype) == ((3, 8, 8), torch.float32, torch.uint8)
    torch.testing.assert_close(result[:, 4, 4], expected)
    torch.testing.assert_close(wdspipe.Images(8).normalize(raw), result)


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"crop": "centre"}, {"crop": "center", "letterbox": True}, {"flip": 2}, {"std": (1, 1)}]
)
def test_impossible_settings_are_refused(options):
    with pytest.raises(wdspipe.UsageError):
        wdspipe.Images(**options)


def test_a_callers_function_draws_from_seeded_globals_which_are_then_restored():
    def noisy(image):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()]).reshape(3, 1, 1)

    processor = as_route(noisy)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first, again, other = (rendered(processor, picture(), seed)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and (first != other).all()
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_a_function_that_gives_no_picture_is_refused_at_once():
    with pytest.raises(wdspipe.UsageError, match="channels, height, width"):
        as_route(lambda image: "text")


@pytest.mark.parametrize("keep", [lambda floats: floats[1], lambda floats: floats.numpy()[1], torch.from_dlpack])
def test_floats_memory_is_used_again_only_when_nothing_sees_it(keep, monkeypatch):
    monkeypatch.setattr(memory, "_spare", deque(maxlen=3))  # Without what other tests have left.
    images, black = wdspipe.Images(), torch.zeros((8, 3, 224, 224), dtype=torch.uint8)
    floats = images.finish(black)
    kept, address = keep(floats), floats.data_ptr()
    del floats
    others = [images.finish(black + 255) for _ in range(3)]
    assert kept.max() < 0 < min(other.min() for other in others)
    del kept
    assert images.finish(black[:7]).data_ptr() == address
