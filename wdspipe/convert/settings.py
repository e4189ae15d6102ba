"""Everything that decides a conversion's bytes."""

from dataclasses import dataclass, fields, replace
from typing import Any

from wdspipe.convert.splits import HASH_KINDS
from wdspipe.errors import UsageError, check_choice, check_count, import_named
from wdspipe.fingerprint import fingerprint_of
from wdspipe.media.video import check_sampling
from wdspipe.samples.transforms import Transform, check_transform
from wdspipe.shards.manifest import SIDES
from wdspipe.shards.tar.writer import SHARD_BYTES, SHARD_SAMPLES
from wdspipe.shards.writing.jobs import flag
from wdspipe.sources.base import Options

IMAGE_FORMATS = ("jpg", "png", "webp", "keep")

_OPTIONAL_COUNTS = "quality resize resize_long min_side min_caption max_caption limit max_train max_eval".split()
_PLACES = ("images", "storage")
"""They say where the data is, which may change between jobs, and may hold secrets."""


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """Each field is the option of `wdspipe convert` with that name."""

    shard_samples: int = SHARD_SAMPLES
    shard_size: int = SHARD_BYTES
    image_format: str | None = None
    quality: int | None = None
    resize: int | None = None
    resize_long: int | None = None
    video_fps: float | None = None
    decode_all: bool = False
    box_frame: str | None = None
    stretched: bool = False
    drop_bad_boxes: bool = False
    first_mention: bool = False
    min_side: int | None = None
    max_aspect: float | None = None
    min_caption: int | None = None
    max_caption: int | None = None
    captions: str = "all"
    shuffle: bool = False
    seed: int = 0
    limit: int | None = None
    dedupe: bool = False
    eval_mod: int | None = None
    hash: str = "pixels"
    near: bool | None = None
    max_train: int | None = None
    max_eval: int | None = None
    logits: bool = False
    tensors: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        least = dict.fromkeys(_OPTIONAL_COUNTS, 1) | {"eval_mod": 2, "min_caption": 0}
        counts = {name: low for name, low in least.items() if getattr(self, name) is not None}
        for name, low in (counts | {"shard_samples": 1, "shard_size": 1, "seed": 0}).items():
            check_count(flag(name), getattr(self, name), least=low)
            object.__setattr__(self, name, int(getattr(self, name)))
        if self.image_format is not None:
            object.__setattr__(self, "image_format", self.image_format.lower().replace("jpeg", "jpg"))
            check_choice("--image-format", self.image_format, IMAGE_FORMATS)
        if self.box_frame is not None:
            check_choice("--box-frame", self.box_frame, ("upright", "stored"))
        check_choice("--captions", self.captions, ("all", "first", "list"))
        check_sampling(self.video_fps, None, "--video-fps")
        check_choice("--hash", self.hash, HASH_KINDS)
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
