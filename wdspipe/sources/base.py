"""What a layout must offer: records, in an order that is the same every time."""

import codecs
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from xxhash import xxh3_128

from wdspipe.errors import UsageError, check_choice, check_count
from wdspipe.shards.finding.locate import TAR_NAME
from wdspipe.shards.writing.jobs import flag
from wdspipe.sources.box_formats import BOX_FORMATS
from wdspipe.storage.access import Storage
from wdspipe.storage.urls import without_signatures

if TYPE_CHECKING:
    from wdspipe.samples.dialects.media import Footage

SPLITS = ("train", "val", "valid", "validation", "dev", "test", "eval")

READING, COLUMNS, BOXES, IMAGES = "Reading the source", "A table's columns", "Boxes", "Images"
CHOOSING, SPLITTING, SHARDS = "Choosing samples", "Train and eval sides", "Shards"
GROUPS = (READING, COLUMNS, BOXES, IMAGES, CHOOSING, SPLITTING, SHARDS)
"""The headings of `wdspipe convert --help`, in order."""

_DIGESTED_BYTES = 8 << 20


@dataclass(frozen=True)
class Phrase:
    """In place of a span, words that are to be found in the caption."""

    words: str


@dataclass(kw_only=True)
class Record:
    """One sample as its source gives it.

    Args:
        image: the image's bytes; a `str`, which is a name from the data and must lie in the image folders; or
            a `Path`, which is opened as it is.
        more_images: further images, each given like `image`.
        more_captions: records with further captions of the image, and their boxes. Tasks draw among them all.
        videos: by default those that `info` names, or that stand in place of the images.
        suffix: the image's suffix in another shard, which stays when the image is kept as it is.
        boxes: rows of four numbers in `box_format`. Empty says that the image has none, and None says nothing.
        box_frame: "upright" or "stored": whether boxes and points were drawn after EXIF turned the image, or before.
        spans: for each box, its phrase's character offsets in the caption, end excluded. By default the whole caption.
        points: each phrase's rows of x and y. A phrase with none says that the image has no such thing.
        point_scale: the number that stands for a whole side, such as 1 or 100. Without it, points are in pixels.
        size: the width and height that the annotation states for the image.
        label: a class index.
        relation: subject, predicate and object. With their two boxes they make an instruct sample.
        info: everything else that the source says. It becomes the `json` member. Without a caption, boxes or a
            label, turns in it such as `messages` make the sample a conversation. Beside those they are only stored.
        members: further members by suffix, as `Writer.write` takes them. They override those made from other fields.
        key: the sample's key. By default its number in the source.
        where: the file and row, for the list of rejected rows.
        notes: things to count in the summary, such as `{"crowd boxes left out": 2}`.
    """

    image: bytes | str | Path | None = None
    more_images: Sequence[bytes | str | Path] = ()
    videos: "Sequence[Footage]" = ()
    suffix: str | None = None
    caption: str | None = None
    more_captions: "Sequence[Record]" = ()
    boxes: Sequence[Sequence[float]] | None = None
    box_format: str | None = None
    box_frame: str | None = None
    spans: Sequence[Sequence[int] | Phrase] | None = None
    points: Mapping[str, Sequence[Sequence[float]]] | None = None
    point_scale: float | None = None
    size: tuple[float, float] | None = None
    label: int | None = None
    relation: tuple[str, str, str] | None = None
    info: Mapping[str, Any] | None = field(default_factory=dict)
    members: Mapping[str, Any] = field(default_factory=dict)
    key: str | None = None
    where: str = ""
    notes: Mapping[str, int] = field(default_factory=dict)

    @property
    def images(self) -> list[bytes | str | Path]:
        return [image for image in (self.image, *self.more_images) if image is not None]

    def files(self) -> list[bytes | str | Path]:
        """Its images, videos and frames."""
        return [*self.images, *(file for video in self.videos for file in video.files)] if self.videos else self.images


@dataclass(frozen=True)
class Rejected:
    """A row that cannot become a sample. Rows are counted by `reason`, so put what varies in `detail`."""

    where: str
    reason: str
    detail: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "detail", without_signatures(self.detail))  # It goes to the terminal, and into OUT.

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.where, self.reason, self.detail)))


def option(group: str, metavar: str, text: str, default: Any = None, **checks: Any) -> Any:
    """A field that is an option of `wdspipe convert`, with its heading and its words in `--help`.

    `checks` are `least`, for a whole number, or `choices`.
    """
    return field(default=default, metadata={"group": group, "metavar": metavar, "help": text, **checks})


def switch(group: str, text: str) -> Any:
    return option(group, "", text, False)


@dataclass(frozen=True, kw_only=True)
class Options:
    """How the user wants a source read. Each field is the option of `wdspipe convert` with that name."""

    format: str | None = option(READING, "NAME", "The layout, if it cannot be told: LAYOUTS, or MODULE:CLASS.")
    images: Sequence[str | os.PathLike[str]] = option(
        READING, "DIR", "A folder, tar or zip with the images. Repeatable.", ()
    )
    allow_outside: bool = switch(READING, "Follow paths and links out of those folders.")
    encoding: str | None = option(READING, "NAME", "Of text that is not UTF-8 or UTF-16, such as cp1252.")
    image_column: str | None = option(COLUMNS, "NAME", "The column of images or of their names.")
    caption_column: str | None = option(COLUMNS, "NAME", "The column of captions, or '' for none.")
    box_column: str | None = option(
        COLUMNS, "NAME", "The column of boxes, four joined by commas, or ''. For YOLO: 2, 3 or polygon."
    )
    span_column: str | None = option(COLUMNS, "NAME", "The column of each box's character offsets.")
    phrase_column: str | None = option(COLUMNS, "NAME", "The column of each box's words or category.")
    label_column: str | None = option(COLUMNS, "NAME", "The column of classes, or '' for none.")
    question: str | None = option(COLUMNS, "TEMPLATE", "Make each row a question: words, with columns between braces.")
    answer: str | None = option(COLUMNS, "NAME", "The column of its answer, or of its accepted answers.")
    ignore_fields: Sequence[str] = option(READING, "NAME,...", "Go without these fields of rows, turns or boxes.", ())
    box_format: str | None = option(
        BOXES,
        "FORMAT",
        "xyxy, xywh, cxcywh or yxyx, in pixels or with -fraction or -1000; or voc.",
        choices=BOX_FORMATS,
    )
    box_style: str | None = option(BOXES, "NAME", "How boxes are written in conversations' text, such as qwen2-vl.")
    box_pixels: int | None = option(
        BOXES, "N", "qwen2.5-vl's pixels are of images resized for this max_pixels.", least=1000
    )
    class_names: Sequence[str] = option(COLUMNS, "A,B,...", "Names for categories 0, 1, ..., or a file of them.", ())
    keep_crowds: bool = switch(BOXES, "Keep COCO's crowd boxes.")
    members: Sequence[str] = option(READING, "FIELD,...", "The members to keep from existing shards.", ())
    split: str | None = option(READING, "NAME", "The source's own splits to take, as in train,restval.")
    subset: str | None = option(READING, "NAME", "A Hugging Face dataset's configuration.")
    streaming: bool = switch(READING, "Stream a Hugging Face dataset.")
    transform: str | Callable[..., Any] | None = option(  # noqa: RUF009
        CHOOSING, "MODULE:F", "Your function of (sample, rng), which gives a sample or None."
    )
    storage: Storage = field(default_factory=Storage)

    def __post_init__(self) -> None:
        for one in fields(self):
            value = getattr(self, one.name)
            if "least" in one.metadata and value is not one.default:
                check_count(flag(one.name), value, least=one.metadata["least"])
                object.__setattr__(self, one.name, int(value))
            if "choices" in one.metadata and value is not one.default:
                check_choice(flag(one.name), value, one.metadata["choices"])
        folders = [self.images] if isinstance(self.images, str | os.PathLike) else self.images or ()
        object.__setattr__(self, "images", tuple(os.path.abspath(os.path.expanduser(path)) for path in folders))
        for folder in self.images:
            if not (os.path.isdir(folder) or (os.path.isfile(folder) and is_archive(os.fspath(folder)))):
                raise UsageError(f"the image folder {folder} does not exist")
        for name in ("class_names", "members", "ignore_fields"):
            words = getattr(self, name) or ()
            object.__setattr__(self, name, tuple(map(str.strip, words.split(",") if isinstance(words, str) else words)))
        if bool(self.question) != bool(self.answer):
            raise UsageError("--question and --answer go together, as in --question '{question}' --answer answers")
        if self.question and (self.caption_column or self.box_column or self.label_column):
            raise UsageError("--question makes conversations, so it takes no column of captions, boxes or classes")
        if self.encoding is not None:
            try:
                codecs.getincrementaldecoder(self.encoding)
                "a".encode(self.encoding)
            except LookupError:
                raise UsageError(f"{self.encoding!r} is not a text encoding: try cp1252, gbk or utf-16") from None


class Source(ABC):
    """A data set in some layout. Only `records` must be written. It runs in the calling process.

    Attributes:
        location, path: SOURCE as the user wrote it, and as an absolute local path.
    """

    name: ClassVar[str] = "custom"

    def __init__(self, location: str | os.PathLike[str] = "", options: Options | None = None) -> None:
        self.location = os.fspath(location)
        self.path = Path(os.path.abspath(os.path.expanduser(location)))
        self.options = options or Options()

    @abstractmethod
    def records(self) -> Iterator[Record | Rejected]:
        """Every row, in the same order on each call."""

    def count(self) -> int | None:
        """About how many records there are, for the progress bar."""
        return None

    def image_format(self) -> str | None:
        """What its images become unless the user chooses. With None, lossless ones stay and the rest are JPEG."""
        return None

    def files(self) -> Iterable[Path]:
        """The annotation files that the records come from."""
        return [self.path] if self.path.is_file() else []

    def fingerprint(self) -> str:
        """Text that changes when the source does, so that a rerun is refused at once. By default, of `files`."""
        return digest_of(map(content_digest, self.files()))

    def image_folders(self) -> Sequence[Path]:
        """Where images are looked for by name, in order, unless the user names the folders.

        The usual folders inside these, such as `images`, are searched too.
        """
        return [self.path.parent if self.path.is_file() else self.path]


def is_archive(name: str) -> bool:
    return bool(TAR_NAME.search(name)) or name.lower().endswith(".zip")


def folders_named(parent: Path, *names: str) -> list[Path]:
    """The folders in `parent` that have one of these names, in any letter case."""
    wanted = [name.lower() for name in names]
    try:
        found = sorted(own for own in os.listdir(parent) if own.lower() in wanted and (parent / own).is_dir())
    except OSError:
        return []
    return [parent / own for own in sorted(found, key=lambda own: wanted.index(own.lower()))]


def digest_of(texts: Iterable[str]) -> str:
    digest = xxh3_128()
    for text in texts:
        digest.update(text.encode(errors="surrogatepass") + b"\0")
    return digest.hexdigest()


def content_digest(path: str | Path) -> str:
    """Of a large file, only its size and its two ends. The rest is compared as its rows are read."""
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            digest = xxh3_128(file.read(min(size, _DIGESTED_BYTES)))
            if size > _DIGESTED_BYTES:
                file.seek(max(size - _DIGESTED_BYTES, _DIGESTED_BYTES))
                digest.update(file.read())
    except OSError:
        return "unreadable"
    return f"{size} {digest.hexdigest()}"
