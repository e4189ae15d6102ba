"""The perceptual hash, and the search among hashes."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.curate.kit import encoded, scene
from tests.support import picture
from wdspipe.media import hashing
from wdspipe.media.hashing import HASH_BYTES, as_hashes, near_groups, near_partners, perceptual_hash

COPIES = {
    "half the size": lambda image: encoded(image.reduce(2)),
    "a thumbnail": lambda image: encoded(image.resize((96, 96 * image.height // image.width))),
    "squeezed to a square": lambda image: encoded(image.resize((224, 224), Image.Resampling.NEAREST)),
    "quality 15": lambda image: encoded(image, quality=15),
    "PNG": lambda image: encoded(image.reduce(3), "PNG", compress_level=0),
    "WebP": lambda image: encoded(image.reduce(2), "WEBP", quality=40, method=0),
    "grey": lambda image: encoded(image.convert("L")),
}


def groups(images):
    return near_groups(as_hashes(map(perceptual_hash, images))).tolist()


@pytest.mark.slow
def test_copies_of_real_photos_are_found_with_no_false_pair(data):
    paths = sorted(data.glob("coco-tiny/*2017/*.jpg"))
    originals = as_hashes(perceptual_hash(path.read_bytes()) for path in paths)
    assert near_groups(originals).tolist() == list(range(100))
    photos = [Image.open(path).convert("RGB") for path in paths]
    for name, copy in COPIES.items():
        partners = near_partners(originals, as_hashes(perceptual_hash(copy(photo)) for photo in photos))
        assert ((partners == np.arange(100)) | (partners == -1)).all(), name
        assert (partners >= 0).sum() >= 98, name


def test_flat_images_are_copies_only_of_their_own_colour():
    colours = ["white", "black", (200, 30, 30), (30, 30, 200), (128, 128, 128), (131, 131, 131)]
    images = [picture(colour=colour, format="PNG") for colour in colours]
    assert groups([*images, picture((300, 100), "white")]) == [0, 1, 2, 3, 4, 5, 0]


def test_drawings_differ_by_place_and_by_colour():
    def square(left, colour, scale=1):
        image = Image.new("RGB", (256, 192), "white")
        ImageDraw.Draw(image).rectangle((left, 40, left + 60, 100), colour)
        return encoded(image.reduce(scale))

    assert groups([square(30, "red"), square(30, "blue"), square(150, "red"), square(30, "red", 2)]) == [0, 1, 2, 0]


def test_pages_with_a_few_lines_of_other_words_differ():
    def page(seed):
        image, letters = (
            Image.new("RGB", (600, 800), "white"),
            np.random.default_rng(seed).choice([*"etaoin "], (3, 45)),
        )
        ImageDraw.Draw(image).text((50, 50), "\n".join(map("".join, letters)), "black", font_size=14)
        return encoded(image)

    assert groups(map(page, range(20))) == list(range(20))


def test_slopes_in_other_directions_differ():
    assert groups(encoded(Image.linear_gradient("L").rotate(turn), "PNG") for turn in (0, 90, 180, 270)) == [0, 1, 2, 3]


def test_an_image_is_hashed_as_it_is_shown():
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = Image.open(io.BytesIO(scene(1))).transpose(Image.Transpose.ROTATE_90)
    assert groups([scene(1), encoded(turned, exif=exif), encoded(turned)]) == [0, 0, 2]


def test_no_image_is_near_nothing():
    assert near_groups(as_hashes([bytes(HASH_BYTES), perceptual_hash(scene(0)), bytes(HASH_BYTES)])).tolist() == [
        0,
        1,
        2,
    ]
    assert near_groups(as_hashes([])).tolist() == []


def random_hashes(count):
    hashes = np.random.default_rng(0).integers(0, 2**64, (count, 5), np.uint64)
    hashes[:, 4] = 100 << 32  # No tint, and no plain background.
    return hashes


def test_the_index_finds_every_pair_within_four_of_the_lowest_bits():
    originals, rng = random_hashes(2000), np.random.default_rng(1)
    copies = originals.copy()
    for word in (0, 0, 0, 0, *(1, 2, 3) * 5):
        copies[:, word] ^= np.uint64(1) << rng.integers(0, 64, 2000).astype(np.uint64)
    assert near_partners(originals, copies).tolist() == list(range(2000))


@pytest.mark.parametrize("kind", ["distinct", "exact copies", "one index key"])
def test_comparisons_grow_with_the_hashes_and_not_with_their_pairs(kind, monkeypatch):
    hashes, compared, are_near = random_hashes(1500), [], hashing._are_near
    if kind != "distinct":
        hashes[:, : 5 if kind == "exact copies" else 1] = hashes[0, : 5 if kind == "exact copies" else 1]
    monkeypatch.setattr(hashing, "_are_near", lambda left, right: compared.append(len(left)) or are_near(left, right))
    assert len(set(near_groups(hashes).tolist())) == (1 if kind == "exact copies" else 1500)
    assert sum(compared) <= (1500 * 16 if kind == "one index key" else 10)
