"""What `ground` and `export` share: samples that are one image with a caption, and giving up on a useless source."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, groupby, islice, pairwise
from typing import NamedTuple, TypeVar

from PIL import Image

from wdspipe.errors import BadSample, DataError, Skip
from wdspipe.media.image import StoredImage
from wdspipe.samples.members import IMAGE_MEMBERS, members
from wdspipe.samples.sample import Sample
from wdspipe.shards.mapping import Receipt
from wdspipe.shards.visits import Visit

T = TypeVar("T")

MEMBERS = IMAGE_MEMBERS | {"txt", "cls", "json"}
"""The columns that are read of a table."""
_MOST_UNUSABLE = 10_000


class Captioned(NamedTuple):
    sample: Sample
    image: StoredImage
    caption: str


def captioned(visit: Visit) -> Iterator[Captioned]:
    """The others are rejected."""
    for _, stored in visit.samples():
        sample = Sample(stored)
        try:
            if not sample.images or sample.caption is None or sample.kind != "caption":
                held = "a conversation" if sample.conversation else ", ".join(visit.shard.fields or members(sample))
                raise BadSample("no caption" if sample.images else "no image", f"the shard holds {held}")
            item = Captioned(sample, sample.only_image(), sample.caption)
        except Skip as why:
            visit.reject(sample.key, why)
        else:
            yield item


def prepared_images(
    visit: Visit, items: Iterable[Captioned], prepare: Callable[[Image.Image], T], batch_size: int, threads: int
) -> Iterator[list[tuple[T, list[Captioned]]]]:
    """Batches of what `prepare` makes of each image, with the neighbouring samples that share it.

    Several threads work on the next batch while one is in use. Samples whose image does not decode are rejected.
    """

    def attempt(group: list[Captioned]) -> T | BadSample:
        try:
            return prepare(group[0].image.decode())
        except BadSample as why:
            return why

    groups = (list(group) for _, group in groupby(items, lambda item: item.image.data))
    batches = chain(iter(lambda: list(islice(groups, batch_size)), []), [[]])  # The last is only looked ahead to.
    with ThreadPoolExecutor(threads) as pool:  # It is waited for, since a thread inside torch would abort the exit.
        begun = ((batch, pool.map(attempt, batch) if threads > 1 else map(attempt, batch)) for batch in batches)
        for (batch, results), _ in pairwise(begun):
            sound = []
            for made, group in zip(results, batch, strict=True):
                if isinstance(made, BadSample):
                    for item in group:
                        visit.reject(item.sample.key, made)
                else:
                    sound.append((made, group))
            if sound:
                yield sound


def unless_useless(receipts: Iterable[Receipt[T]], refusal: str) -> Iterator[Receipt[T]]:
    """Raises `DataError` with these words if no sample was used, in all or among the first ten thousand."""
    used, unusable, first = 0, 0, None
    for receipt in receipts:
        yield receipt
        used, unusable = used + receipt.readable - receipt.rejected, unusable + len(receipt.damage)
        first = first or next(iter(receipt.damage), None)
        if not used and unusable >= _MOST_UNUSABLE:
            break
    if not used:
        raise DataError(f"{refusal}: {first or 'the shards hold no samples'}")
