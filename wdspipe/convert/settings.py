"""Everything that decides a conversion's bytes."""

import pickle
from dataclasses import dataclass, fields, replace
from typing import Any

from wdspipe.convert.splits import HASH_KINDS
from wdspipe.errors import UsageError, check_choice, import_named
from wdspipe.fingerprint import fingerprint_of
from wdspipe.media.video import check_sampling
from wdspipe.samples.transforms import Transform, check_transform
from wdspipe.shards.manifest import SIDES
from wdspipe.shards.tar.writer import SHARD_BYTES, SHARD_SAMPLES
from wdspipe.sources.base import BOXES, CHOOSING, IMAGES, SHARDS, SPLITTING, Options, option, switch

_BOX_FRAMES = ("upright", "stored")
_PLACES = ("images", "storage")
"""They say where the data is, which may change between jobs, and may hold secrets."""


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """Each field is the option of `wdspipe convert` with that name."""

    shard_samples: int = option(SHARDS, "N", "Most samples in a shard.", SHARD_SAMPLES, least=1)
    shard_size: int = option(SHARDS, "SIZE", "Most bytes in a shard.", SHARD_BYTES, least=1)
    image_format: str | None = option(
        IMAGES, "FORMAT", "jpg, png, webp or keep.  [default: jpg; keep for shards and lossless images]"
    )
    quality: int | None = option(IMAGES, "1..100", "Re-encode at this quality.  [otherwise 95 where needed]", least=1)
    resize: int | None = option(IMAGES, "PIXELS", "Shrink media to this short side.", least=1)
    resize_long: int | None = option(IMAGES, "PIXELS", "Shrink media to this long side.", least=1)
    video_fps: float | None = option(
        IMAGES, "N", "Keep N frames a second of videos, in a form that is cheap to decode."
    )
    decode_all: bool = switch(IMAGES, "Decode even the JPEGs that pass through.")
    box_frame: str | None = option(
        BOXES, "FRAME", "upright or stored: what boxes refer to on an EXIF-rotated image.", choices=_BOX_FRAMES
    )
    stretched: bool = switch(BOXES, "Images were stretched from their stated size.")
    drop_bad_boxes: bool = switch(BOXES, "Leave out a bad box, not its sample.")
    first_mention: bool = switch(BOXES, "Tie a box to the first place of a repeated phrase.")
    min_side: int | None = option(CHOOSING, "PIXELS", "Leave out images with a shorter side.", least=1)
    max_aspect: float | None = option(CHOOSING, "RATIO", "Leave out longer or taller shapes.")
    min_caption: int | None = option(CHOOSING, "CHARS", "Leave out shorter captions.", least=0)
    max_caption: int | None = option(CHOOSING, "CHARS", "Leave out longer captions.", least=1)
    captions: str = option(
        CHOOSING, "all|first|list", "A sample for each caption of an image, for its first, or one with them all.", "all"
    )
    shuffle: bool = switch(CHOOSING, "Shuffle across all shards.")
    seed: int = option(CHOOSING, "N", "For --shuffle and --transform.", 0, least=0)
    limit: int | None = option(CHOOSING, "N", "Write only N samples.", least=1)
    dedupe: bool = switch(CHOOSING, "Keep one sample of each image and caption.")
    eval_mod: int | None = option(SPLITTING, "M", "Write OUT/train and OUT/eval, with 1 image in M in eval.", least=2)
    hash: str = option(SPLITTING, "KIND", "pixels, or png-md5 for PixelModel's splits.", "pixels", choices=HASH_KINDS)
    near: bool | None = option(
        SPLITTING, "", "Keep resized and recompressed copies on one side.  [default: near, except with png-md5]"
    )
    max_train: int | None = option(SPLITTING, "N", "Cap the train side.", least=1)
    max_eval: int | None = option(SPLITTING, "N", "Cap the eval side.", least=1)
    logits: bool = switch(SHARDS, "Add logits.pyd, for CoVLM's own loader.")
    tensors: bool = switch(SHARDS, "Store boxes and logits as torch tensors.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_format is not None:
            object.__setattr__(self, "image_format", self.image_format.lower().replace("jpeg", "jpg"))
            check_choice("--image-format", self.image_format, ("jpg", "png", "webp", "keep"))
        check_choice("--captions", self.captions, ("all", "first", "list"))
        check_sampling(self.video_fps, None, "--video-fps")
        check_transform(self.function)
        if (self.quality or 0) > 100:
            raise UsageError(f"--quality must lie between 1 and 100, not {self.quality}")
        if self.max_aspect is not None and not self.max_aspect >= 1:
            raise UsageError(f"--max-aspect is the long side over the short, so 1 or more, not {self.max_aspect}")

    def with_split_checked(self) -> "Settings":
        """Apart from the other checks, since `--append` can supply the split. It also settles `near`."""
        if (self.max_train or self.max_eval) and not self.eval_mod:
            raise UsageError("--max-train and --max-eval cap the sides of a split: add --eval-mod, or use --limit")
        if self.near and not self.eval_mod:
            raise UsageError("--near keeps near copies on one side of a split: add --eval-mod")
        if self.eval_mod and self.near is None:  # PixelModel's rule has no near copies.
            return replace(self, near=self.hash != "png-md5")
        return self

    def check_travels(self) -> None:
        """Refuse a function that cannot be sent to worker processes."""
        try:
            pickle.dumps(self.transform)
        except (pickle.PicklingError, AttributeError, TypeError):
            remedy = "define it at a module's top level, or pass workers=0"
            raise UsageError(f"workers cannot get this transform: {remedy}") from None

    @property
    def wants_jpeg(self) -> bool:
        """Whether an option implies it: a quality, or CoVLM's own loader."""
        return self.quality is not None or self.logits or self.tensors

    @property
    def function(self) -> Transform | None:
        """That of `--transform`. It travels to the workers by its name, where it was given as one."""
        return import_named(self.transform) if isinstance(self.transform, str) else self.transform

    @property
    def keeps_images(self) -> bool:
        """Whether no option looks at images or changes them."""
        options = self.quality, self.resize, self.resize_long, self.decode_all, self.min_side, self.max_aspect
        return self.image_format == "keep" and not any(options) and not self.needs_hashes

    @property
    def needs_hashes(self) -> bool:
        return self.dedupe or self.eval_mod is not None

    @property
    def caps(self) -> dict[str, int | None]:
        return dict(zip(SIDES, (self.max_train, self.max_eval), strict=True))

    def recorded(self) -> dict[str, Any]:
        """As JSON data: the shard limits, and whatever else is not at its default."""
        values = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name not in _PLACES
            and getattr(self, field.name) is not False
            and (field.name.startswith("shard_") or getattr(self, field.name) != field.default)
        }
        if self.transform:
            values["transform"] = fingerprint_of(self.function)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
