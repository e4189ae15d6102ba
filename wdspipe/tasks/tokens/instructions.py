"""`Instructions`: a relation between two boxes, as a statement or as a question with its answer."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from wdspipe import limits
from wdspipe.errors import BadSample, Skip, UsageError
from wdspipe.media.boxes import Boxes, has_area
from wdspipe.media.image import StoredImage
from wdspipe.media.transform import ImageProcessor, Images
from wdspipe.samples.leeway import leeway_under
from wdspipe.samples.markers import MARKERS
from wdspipe.samples.members import IMAGE_MEMBERS, checked_text, member, text_of
from wdspipe.samples.sample import Sample, as_sample
from wdspipe.shards.pickles.load import load_pickle
from wdspipe.shards.shard import RawSample
from wdspipe.tasks.items import Tokenized
from wdspipe.tasks.tokens.captions import Captions
from wdspipe.tasks.tokens.templates import PEOPLE, RELATIONS, RULES, checked_templates, fill, relation_words

DATASET, DATA, IMAGE_PATH = "dataset.txt", "data.pyd", "image_path.txt"

_ONLY_STATED = ("and", "of")
_SURELY_PIXELS = 2


@dataclass(slots=True, kw_only=True)
class _Instruction(Tokenized):
    """A sample whose image may still be a file. That is read last, since a block of whole photographs is too large."""

    image: StoredImage | Path
    seed: int
    words: str


class Instructions(Captions):
    """Each sample becomes one row, `BOS [image] PAD*image_tokens [endofimage] filled template EOS`.

    Samples are Visual Genome's relations or PISC's pairs of people; `docs/tasks.md` has their members. The
    first arguments are those of `Captions`. `Images` never crops here, since both boxes must stay in it.

    Args:
        image_root: the folder that `image_path.txt` is relative to, for samples without an image of their own.
        templates: your own, for `"vg_relation"` (six) or `"pisc_relation_split"` (two).
        trust_pickles: load `data.pyd` without restriction, which lets it run code.
    """

    members = IMAGE_MEMBERS | {DATASET, DATA, IMAGE_PATH}
    _markers = MARKERS

    def __init__(
        self,
        tokenizer: Any,
        max_length: int = 608,
        image_tokens: int = 256,
        images: ImageProcessor | None = None,
        *,
        image_root: str | os.PathLike[str] | None = None,
        templates: Mapping[str, Sequence[str]] | None = None,
        trust_pickles: bool = False,
    ) -> None:
        images = replace(images, crop=None) if isinstance(images, Images) else images
        super().__init__(tokenizer, max_length, image_tokens, images, single=True)
        self._images.check_follows_regions()
        self._templates = checked_templates(templates or {})
        self._root = Path(image_root or "").expanduser().absolute()
        self._trust_pickles = trust_pickles
        if not self._root.is_dir():
            raise UsageError(f"image_root {self._root} is not a folder")
        empty = (fill(text, dict.fromkeys(RULES[name].words, "")) for name in RULES for text in self._templates[name])
        if (least := min(len(self._encode("", text, Counter()).ids) for text in empty) + 1) > max_length:
            raise UsageError(f"no template fits a row of {max_length} tokens: raise max_length well above {least}")

    def prepare(self, sample: RawSample, rng: np.random.Generator) -> Tokenized:
        sample = as_sample(sample)
        name = text_of(sample, DATASET).strip()
        if name not in RULES:
            raise BadSample("unknown dataset", f"{DATASET} says {name!r:.60}, not {RELATIONS} or {PEOPLE}")
        boxes, names = self._read(name, member(sample, DATA))
        notes: Counter[str] = Counter()
        stripped = [self._guard(text, notes).strip() for text in names]
        words = relation_words(*stripped) if name == RELATIONS else {"relation": stripped[0]}
        if name == PEOPLE and rng.random() < 0.5:
            boxes = boxes[::-1]
        templates = self._templates[name]
        number = 0 if words.get("predicate", "").lower() in _ONLY_STATED else int(rng.random() * len(templates))
        text = fill(templates[number], words)
        item = self._encode(sample.key, text, notes).followed_by([self._vocabulary.eos])
        if len(item.ids) > self._row_length:
            raise Skip("too long", f"{len(item.ids):,} tokens do not fit a row of {self._row_length:,}")
        groups = [boxes[list(map("AB".index, group))] for group in RULES[name].groups[number].split()]
        seed = int(rng.random() * 2**53)
        return _Instruction(
            item.key, item.ids, item.learned, notes, groups=groups, image=self._image(sample), seed=seed, words=text
        )

    def load(self, item: Tokenized) -> Tokenized:
        assert isinstance(item, _Instruction)
        image = _read_image(item.image) if isinstance(item.image, Path) else item.image
        leeway = partial(leeway_under, item.key, item.words, np.concatenate(item.groups))
        plan = self._images.plan(image, np.random.default_rng(item.seed), leeway, has_regions=True)
        groups = [plan.region_view.move(group) for group in item.groups]
        if not all(has_area(group).all() for group in groups):
            raise Skip("boxes cropped away", "the image processor cuts one of them off")
        return super().load(Tokenized(item.key, item.ids, item.learned, item.notes, plans=[plan], groups=groups))

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "templates": xxh3_64_hexdigest(ascii(self._templates).encode())}

    def _read(self, name: str, data: Any) -> tuple[Boxes, list[str]]:
        """Both boxes, and the names: subject, predicate and object, or the relation alone."""
        if isinstance(data, bytes):
            data = load_pickle(data, trusted=self._trust_pickles)
        try:
            if name == RELATIONS:
                (first, subject), (second, thing), predicate = data
                names = [subject, predicate, thing]
            else:
                first, second, relation = data
                names = [relation]
            boxes = np.array([list(map(float, box)) for box in (first, second)], np.float32).reshape(2, 4)
        except (TypeError, ValueError, OverflowError):
            layout = "((box, name), (box, name), predicate)" if name == RELATIONS else "(box, box, relation)"
            raise BadSample("bad instruction", f"{DATA} is not {layout}") from None
        if not (np.abs(boxes) < _SURELY_PIXELS).all() or not has_area(boxes.clip(0, 1)).all():
            raise BadSample("bad boxes", f"{boxes.tolist()} are not corners, as fractions, with some area between")
        return boxes, [checked_text(word, f"a name in {DATA}") for word in names]

    def _image(self, sample: Sample) -> StoredImage | Path:
        if IMAGE_PATH in sample and IMAGE_MEMBERS.isdisjoint(sample):
            return self._root / text_of(sample, IMAGE_PATH).strip()
        return sample.only_image()


def _read_image(path: Path) -> StoredImage:
    """Only a regular file: the path comes from data, and a pipe or a device might never end."""
    try:
        if not path.is_file():
            raise BadSample("missing image", f"{path} is not a file; image_root says where relative paths begin")
        if path.stat().st_size > limits.MEMBER_BYTES.value:
            raise BadSample("unreadable image", f"{path} is past {limits.MEMBER_BYTES}")
        return StoredImage(path.read_bytes())
    except OSError as error:
        raise BadSample("unreadable image", f"{path}: {error.strerror}") from None
