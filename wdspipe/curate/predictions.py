"""A model's answers: reading a file of them, and finding the boxes and points in their text."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import ArrayLike

from wdspipe.curate.keyed_files import is_parquet, role_of, table_in, whole_rows
from wdspipe.errors import DataError, NotFoundError, UsageError, import_named, require
from wdspipe.media.boxes import Boxes
from wdspipe.media.geometry import Size, View
from wdspipe.samples import box_styles
from wdspipe.samples.box_styles import BoxStyle
from wdspipe.samples.regions import Region
from wdspipe.samples.sample import Sample
from wdspipe.shards.content import CONTENT_ID
from wdspipe.sources.parsing.json_files import TableRow


class Reply(NamedTuple):
    """One answer of a model.

    Attributes:
        phrase: what was asked for, if the question was about one phrase.
        regions: those in the text, on the stored image. None if the text is yet to be parsed.
        size: of the frame that the model saw, if the file says.
    """

    text: str
    phrase: str | None = None
    regions: list[Region] | None = None
    size: Size | None = None
    is_cut: bool = False
    where: str = ""

    def to_json(self) -> dict[str, Any]:
        regions = None if self.regions is None else [region.to_json() for region in self.regions]
        return {"phrase": self.phrase, "text": self.text, "regions": regions, "is_cut": self.is_cut}


@dataclass
class Predictions:
    """A file's replies by key, and then by `content_id`, which may be None. `forms` are those of the questions."""

    by_key: dict[str, dict[str | None, list[Reply]]] = field(default_factory=dict)
    forms: set[str] = field(default_factory=set)

    def of(self, key: str, content: str | None) -> list[Reply]:
        found = self.by_key.get(key, {})
        return found.get(content) or found.get(None, [])

    def add(self, key: str, content: str | None, reply: Reply) -> None:
        replies = self.by_key.setdefault(key, {}).setdefault(content, [])
        same = next((one for one in replies if folded(one.phrase or "") == folded(reply.phrase or "")), None)
        if same is None:
            replies.append(reply)
        elif same.text != reply.text:
            raise DataError(f'{reply.where}: {same.where} has another text for the same "key" and "phrase"')


@dataclass(frozen=True)
class Reading:
    """How marks are found in text. `view_of` gives the frame in which the model sees an image of some size."""

    style: BoxStyle | None = None
    view_of: Callable[[Size], View] | None = None

    @classmethod
    def named(cls, box_style: str | None, processor: str | None) -> "Reading":
        """A style's name or `module:name`, and a processor's name or folder."""
        if processor is None:
            return cls(style_named(box_style) if box_style else None)
        from wdspipe.inspect.training import load_processor
        from wdspipe.tasks.models.families import family_of

        family = family_of(load_processor(processor))
        family.vision.check_follows_regions()
        return cls(style_named(box_style or family.box_style), lambda size: family.vision.tiling(size).view)

    def regions(self, reply: Reply, sample: Sample) -> list[Region]:
        if reply.regions is not None or not sample.images:
            return reply.regions or []
        if self.style is None:
            names = ", ".join(box_styles.ALL_STYLES)
            raise UsageError(f"say how boxes are written, with --box-style ({names}) or --processor")
        if self.style.name == "qwen2.5-vl" and not (self.view_of or reply.size):
            raise UsageError(
                f"{reply.where}: qwen2.5-vl writes pixels of the resized image, whose size is not known: "
                'give --processor, or each row a "size": [width, height]'
            )
        image = marked_image(sample)
        size = sample.images[image].size
        view = self.view_of(size) if self.view_of else View(size, size)
        return regions_in(reply.text, self.style, view, image, reply.size)


def style_named(name: str) -> BoxStyle:
    """One of ours, or the `module:name` of a user's style or its class."""
    found = import_named(name) if ":" in name else name
    return box_styles.as_box_style(found() if isinstance(found, type) else found)


def regions_in(text: str, style: BoxStyle, view: View, image: int = 0, size: Size | None = None) -> list[Region]:
    """The marks that a model wrote of the view's frame, as fractions of the stored image."""
    size = size or view.size
    boxed = [Region(words, _unmoved(boxes, view, 4), image) for words, boxes in style.parse(text, size)]
    pointed = style.parse_points(text, size)
    return boxed + [Region(words, image=image, points=_unmoved(points, view, 2)) for words, points in pointed]


def true_regions(sample: Sample) -> list[Region]:
    """What an answer should mark. In a conversation, the marks of questions and of earlier answers are given."""
    if not sample.conversation:
        return sample.regions
    last = sample.conversation.turns[-1]
    count = sum(isinstance(part, Region) and part.marks > 0 for part in last.parts)
    return sample.regions[-count:] if count and last.role == "assistant" else []


def marked_image(sample: Sample) -> int:
    """Which image an answer's marks are taken to lie on, since few styles say."""
    return next((region.image for region in true_regions(sample)), 0) if sample.conversation else 0


def questions_of(sample: Sample, form: str) -> list[tuple[str | None, Sample]]:
    """Each phrase, with a sample that has its marks alone, where training would draw one in each pass.

    Other forms have one question, about no one phrase.
    """
    if form not in ("refer", "point") or sample.conversation:
        return [(None, sample)]
    boxed = [region for region in sample.regions if len(region.boxes)]
    if form == "refer":
        regions = [Region(region.phrase, region.boxes, span=region.span) for region in boxed]
    else:
        regions = sample.pointed or list(map(_centres, boxed))
    named: dict[str, list[Region]] = {}
    for region in regions:
        if words := folded(region.phrase):
            named.setdefault(words, []).append(region)
    return [(own[0].phrase, sample.replace(regions=own)) for own in named.values()] or [(None, sample)]


def _centres(region: Region) -> Region:
    return Region(region.phrase, span=region.span, points=(region.boxes[:, :2] + region.boxes[:, 2:]) / 2)


def folded(phrase: str) -> str:
    """What two spellings of one phrase have in common."""
    return " ".join(normalize("NFC", phrase.casefold()).split()).strip(" .,;")


def read_predictions(path: Path, encoding: str | None = None) -> Predictions:
    """What `predict` wrote, or rows of `key` and `text`, perhaps with `phrase` and `size`."""
    predictions = Predictions()
    for where, given in _rows(path, encoding):
        row = {role_of(name): value for name, value in given.items()}
        key = row.get("key")
        if type(key) not in (str, int) or key == "":
            raise DataError(f'{where}: a prediction needs "key" and "text"')
        replies = _decoded(row.get("replies")) or [row]
        if not (isinstance(replies, list) and all(isinstance(reply, dict) for reply in replies)):
            raise DataError(f'{where}: "replies" is not as `wdspipe predict` writes it')
        if "score" in row and "text" in row and not (row["text"] or row.get("replies")):
            continue  # In a file of scores, it stands for a sample without an answer.
        content = str(row.get(CONTENT_ID) or "") or None
        for reply in replies:
            predictions.add(str(key), content, _reply(where, reply))
        if isinstance(row.get("form"), str):
            predictions.forms.add(row["form"])
    if not predictions.by_key:
        raise DataError(f"{path} has no predictions")
    return predictions


def _rows(path: Path, encoding: str | None) -> Iterator[tuple[str, TableRow]]:
    if not path.is_file():
        raise NotFoundError(f"{path} is not a file of predictions")
    if not is_parquet(path):
        return whole_rows(table_in(path, encoding))
    parquet = require("pyarrow.parquet", extra="parquet", purpose=f"reading {path.name}")
    try:
        rows = parquet.read_table(path).to_pylist()
    except (ValueError, OSError) as error:
        raise DataError(f"{path} cannot be read: {error}") from None
    return ((f"{path.name}, row {number}", row) for number, row in enumerate(rows, 1))


def _reply(where: str, row: TableRow) -> Reply:
    text, phrase, size = row.get("text"), row.get("phrase"), _decoded(row.get("size"))
    if type(text) in (int, float):
        text = str(text)
    if not isinstance(text, str) or not isinstance(phrase, str | None):
        raise DataError(f'{where}: a prediction needs "key" and "text", and may have "phrase": all are strings')
    if size is not None and not _is_size(size):
        raise DataError(f'{where}: "size" is the [width, height] that the model saw, not {size!r:.60}')
    try:
        regions = None if row.get("regions") is None else [Region(**region) for region in row["regions"]]
    except (TypeError, ValueError):
        raise DataError(f'{where}: "regions" is not as `wdspipe predict` writes it') from None
    return Reply(text, phrase or None, regions, size and (size[0], size[1]), bool(row.get("is_cut")), where)


def _decoded(cell: Any) -> Any:
    """A list, which CSV holds as JSON."""
    if isinstance(cell, str):
        with suppress(ValueError):
            return json.loads(cell) if cell else None
    return cell


def _is_size(size: Any) -> bool:
    return isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)


def _unmoved(marks: ArrayLike, view: View, width: int) -> Boxes:
    """`width` numbers to a mark."""
    pairs = np.asarray(marks, np.float32).reshape(-1, 2)
    unmoved: Boxes = ((pairs * view.size + view.offset) / view.scaled).clip(0, 1).astype(np.float32)
    return unmoved.reshape(-1, width)
