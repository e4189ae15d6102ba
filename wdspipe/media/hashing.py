"""A perceptual hash, and the search for near copies among many hashes.

A hash is five words of 64 bits. Four hold the signs of the image's 256 lowest frequencies, the very lowest first,
which survive resizing and recompression. The fifth holds its tint, which tells a red square from a blue one,
and how much of it is not plain background.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from xxhash import xxh3_128_digest

from wdspipe.media.decoding import decode_pixels

Hashes: TypeAlias = NDArray[np.uint64]
"""`[n, 5]`. A row of zeros stands for no image, and is near nothing."""

HASH_BYTES = 40
_SIGNS, _TINT, _FILLED = slice(0, 32), slice(32, 36), 36  # Their places among a hash's bytes.

_SIDE, _FREQUENCIES = 64, 16
_FLAT = 0.75
"""Below this deviation, in grey levels, an image has no pattern but that of its noise."""
_FAINT = 0.002
"""A frequency under this share of the whole pattern counts as absent, so that noise does not choose its bit."""
_MOST_DIFFERING = 0.25
"""Near copies differ in at most this share of the bits that are set: 32 bits, for a photograph."""
_PLAIN, _MOST_DIFFERING_IF_PLAIN = 4, 0.05
"""Background is within this many levels of the median grey. Images that are mostly that, such as a line of text on a
page, look alike at this scale, so the share that may differ falls towards the second figure."""
_MOST_TINT_CHANGE, _GREY_TINT = 16, 1
_NEIGHBOURS = 16
"""How many of those with the same index key each hash is compared with. It bounds the work on any input."""

_TO_LUMA_AND_CHROMA = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]]).T
_ONES = np.array([byte.bit_count() for byte in range(256)], np.uint8)


def perceptual_hash(image: bytes) -> bytes:
    """The hash of the image as a viewer shows it. Raises `BadSample` for what cannot be decoded."""
    pixels, (width, height) = decode_pixels(image, at_least=(_SIDE, _SIDE))
    small = Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, (0, 0, width, height))
    colours = np.asarray(small, np.float64).reshape(-1, 3)
    planes = colours @ _TO_LUMA_AND_CHROMA
    luma = planes[:, 0] - planes[:, 0].mean()
    cosines, order = _transform()
    frequencies = (cosines @ luma.reshape(_SIDE, _SIDE) @ cosines.T).ravel()[order]
    strength = np.linalg.norm(frequencies)
    if strength < _FLAT * _SIDE:  # All flat images would look alike, so each is known by its colours alone.
        corners = np.asarray(small.reduce(_SIDE // 4)).tobytes()
        return xxh3_128_digest(corners) + xxh3_128_digest(corners, seed=1) + bytes(8)
    sides = np.stack([luma.clip(max=0), luma.clip(min=0)])
    tint = (sides @ planes[:, 1:]) / sides.sum(axis=1, keepdims=True)  # That of the dark pixels, and of the light.
    signs = np.packbits(frequencies > _FAINT * strength)
    if not signs.any():  # A plain slope.
        signs = ~np.packbits(frequencies < -_FAINT * strength)
    filled = round(100 * (np.abs(luma - np.median(luma)) > _PLAIN).mean())
    return b"".join([signs.tobytes(), tint.round().clip(-127, 127).astype(np.int8).tobytes(), bytes([filled, 0, 0, 0])])


def as_hashes(hashes: Iterable[bytes]) -> Hashes:
    return np.frombuffer(b"".join(hashes), "<u8").reshape(-1, HASH_BYTES // 8)


def near_groups(hashes: Hashes) -> NDArray[np.int64]:
    """For each hash, the number of the first in its group: itself, if it has no earlier near copy.

    A group is all that near pairs connect. Equal hashes are searched for once, however many they are.
    """
    rows = np.ascontiguousarray(hashes).view(f"V{HASH_BYTES}").ravel()
    _, firsts, kinds = np.unique(rows, return_index=True, return_inverse=True)
    distinct = hashes[firsts]
    roots = np.arange(len(distinct))
    for left, right in _candidates(distinct[:, 0]):
        apart = roots[left] != roots[right]
        left, right = left[apart], right[apart]
        near = _are_near(distinct[left], distinct[right])
        roots = _joined(roots, left[near], right[near])
    earliest = np.full(len(distinct), len(hashes), np.int64)
    np.minimum.at(earliest, roots, firsts)
    return np.where(hashes.any(axis=1), earliest[roots][kinds], np.arange(len(hashes)))


def near_partners(known: Hashes, hashes: Hashes) -> NDArray[np.int64]:
    """For each of `hashes`, the number of a near copy among `known`, or -1."""
    firsts = near_groups(np.concatenate([known, hashes]))[len(known) :]
    return np.where(firsts < len(known), firsts, -1)


def _candidates(words: NDArray[np.uint64]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Pairs of words that agree in four of their eight bytes, as all do that differ in four bits or fewer.

    Each choice of four bytes is one sort, of the key above the word's number, after which equal keys are neighbours.
    """
    numbers = np.arange(len(words), dtype=np.uint64)
    columns = np.ascontiguousarray(np.ascontiguousarray(words).view(np.uint8).reshape(-1, 8).T)
    for turn, chosen in enumerate(combinations(columns, 4)):
        line = numbers.copy()
        for place, column in enumerate(chosen, 4):
            line.view(np.uint8)[place::8] = column
        line.sort()
        owners, keys = line.view(np.uint32).reshape(-1, 2).T
        starts = np.flatnonzero(keys[1:] == keys[:-1])
        for step in range(1, _NEIGHBOURS + 1):
            starts = starts[starts + step < len(keys)]
            starts = starts[keys[starts + step] == keys[starts]]
            if not len(starts):
                break
            left, right = owners[starts], owners[starts + step]
            is_new = (words[left] != words[right]) | (turn == 0)  # Equal words meet in every turn.
            yield left[is_new], right[is_new]


def _are_near(left: Hashes, right: Hashes) -> NDArray[np.bool_]:
    def ones(words: Hashes) -> NDArray[Any]:
        return _ONES[words.view(np.uint8)[:, _SIGNS]].sum(axis=1)  # type: ignore[no-any-return]

    fewest = np.minimum.reduce([ones(left), ones(right), 256 - ones(left), 256 - ones(right)])
    tints = np.stack([left.view(np.int8)[:, _TINT], right.view(np.int8)[:, _TINT]]).astype(np.int16)
    same_tint = np.abs(tints[0] - tints[1]).max(axis=1) <= _MOST_TINT_CHANGE
    one_is_grey = (np.abs(tints).max(axis=2) <= _GREY_TINT).any(axis=0)
    filled = np.maximum(left.view(np.uint8)[:, _FILLED], right.view(np.uint8)[:, _FILLED]) / 100
    allowed = fewest * np.minimum(_MOST_DIFFERING_IF_PLAIN + filled / 2, _MOST_DIFFERING)
    return (ones(left ^ right) <= allowed) & (same_tint | one_is_grey)  # type: ignore[no-any-return]


def _joined(roots: NDArray[Any], left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
    """`roots` with the groups of each pair made one."""
    while (apart := roots[left] != roots[right]).any():
        first, second = roots[left[apart]], roots[right[apart]]
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
        while ((above := roots[roots]) != roots).any():
            roots = above
    return roots


@cache
def _transform() -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """The first rows of the cosine transform, and the order of a square of its results from the lowest frequency."""
    steps = np.arange(_FREQUENCIES)
    cosines = np.cos(np.pi * np.outer(steps, np.arange(_SIDE) + 0.5) / _SIDE) * np.sqrt(2 / _SIDE)
    return cosines, np.argsort(np.add.outer(steps**2, steps**2), axis=None, kind="stable")
