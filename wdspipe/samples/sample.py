"""`Sample`: the one reading of what a sample's members mean, for tasks, viewers, the table and `convert`."""

import dataclasses
import io
from collections.abc import Container, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

from PIL import Image

from wdspipe.display import Displayed
from wdspipe.errors import BadSample, Skip, UsageError
from wdspipe.media.boxes import Boxes
from wdspipe.media.image import StoredImage
from wdspipe.media.medium import Medium
from wdspipe.media.timeline import UNREADABLE, Timeline
from wdspipe.media.video import StoredVideo
from wdspipe.media.video_containers import container_of
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS, Annotation, found_in, read_annotation, with_points
from wdspipe.samples.caching import CachingDict, lazy
from wdspipe.samples.dialects.fields import UNKNOWN_FIELD, EveryField
from wdspipe.samples.dialects.media import image_names, image_or_name
from wdspipe.samples.dialects.parsing import parse_conversation
from wdspipe.samples.dialects.rows import check_prompt, conversation_row, may_hold_turns, without_turns
from wdspipe.samples.members import (
    ALL_CAPTIONS,
    EMBEDDED_IMAGES,
    IMAGE_MEMBERS,
    KIND,
    POINTS,
    MemberRoles,
    checked_text,
    filled,
    image_bytes,
    images_in,
    json_of,
    kind_of,
    label_in,
    member_roles,
    members,
    missing,
    plain_members,
    refuse_media,
    refuse_unknown_media,
    text_of,
)
from wdspipe.samples.regions import Region
from wdspipe.samples.storing import listed_captions, plain_kind, to_members
from wdspipe.samples.turns import ACCEPTED, REJECTED, Conversation
from wdspipe.shards.members import TIMELINE, UNJOINED, UNREAD
from wdspipe.shards.shard import RawSample
from wdspipe.shards.tables.roles import question_and_answer
from wdspipe.shards.tar.unread import Unread

_ANNOTATION = (BOXES, SPANS, LOGITS)
_NO_FIELDS = (KIND, POINTS, EMBEDDED_IMAGES, ACCEPTED, REJECTED)
_PLAIN = frozenset({"__key__", "__url__", "txt", "cls", "json", *_ANNOTATION})
_KEEP: Any = object()
"""The default of `replace`'s arguments, for which None means "without"."""


class Sample(CachingDict, Displayed):
    """A sample's members by their suffixes, and what they mean.

    Each attribute is worked out when first asked for. One that is absent is None or empty, and one that cannot be
    read raises `BadSample`, which in a task costs the sample.
    """

    @property
    def key(self) -> str:
        return str(self.get("__key__", ""))

    @lazy
    def kind(self) -> str:
        """What there is to learn, which never raises. It is the first of these that fits:

        "conversation" (turns), "document" (sentences among images, as MMC4's), "caption" (media and a caption),
        "text" (a caption alone), "class" (media and a label), "image" (media alone), "other".
        """
        if self._is_conversation:
            return "conversation"
        if self._document is not None:
            return "document"
        has_media = self._holds("images") or bool(self.video_members)
        has_label = self.get("cls") is not None
        return plain_kind(has_media=has_media, has_caption=self._holds("caption"), has_label=has_label)

    @lazy
    def caption(self) -> str | None:
        """The text of `txt`, or else of `caption`, `text` or `caption.txt`, or else a foreign `json`'s `caption`."""
        if self.caption_member:
            return text_of(self, self.caption_member)
        caption = None if self._recorded_kind else self._json.get("caption")
        return checked_text(caption, "the caption") if isinstance(caption, str) else None

    @lazy
    def captions(self) -> list[str]:
        """All that `convert --captions list` stored, unless the caption has since been replaced. Or else that one."""
        if entries := listed_captions(self):
            return [checked_text(entry.get("text"), "a caption") for entry in entries]
        return [] if self.caption is None else [self.caption]

    @lazy
    def caption_member(self) -> str | None:
        for name in self._roles.captions:
            if isinstance(self[name], bytes | str) or (name == "txt" and self[name] is not None):
                return name
        return None

    @lazy
    def conversation(self) -> Conversation | None:
        """The turns of a conversation. Its images are `images`, and `messages` is the same in transformers' form."""
        try:
            return self._understood_turns
        except BadSample as problem:
            if problem.reason != UNKNOWN_FIELD:
                raise
        return self._turns(EveryField())  # They can be looked at. `check` keeps tasks from learning them.

    @lazy
    def messages(self) -> list[dict[str, Any]] | None:
        return self.conversation.messages() if self.conversation else None

    @lazy
    def answers(self) -> list[str]:
        """The answers to the last question that count as right, with their repeats. Most sources give just one."""
        if not self.conversation or self.conversation.accepted:
            return self.conversation.accepted if self.conversation else []
        text, _, spans = self.conversation.transcript()
        return [text[slice(*spans[-1])]] if self.conversation.turns[-1].role == "assistant" else []

    @lazy
    def rejected(self) -> list[dict[str, Any]] | None:
        """Of a preference pair, the `messages` again with the worse answer."""
        turns = self.conversation.rejected if self.conversation else None
        return Conversation(turns).messages() if turns else None

    @lazy
    def text(self) -> str | None:
        """All the words that there are to learn, to show and to search: turns, sentences or the caption."""
        if self.conversation:
            return self.conversation.transcript().text
        if self._document is not None and isinstance(sentences := self._document.get("text_list"), list):
            return " ".join(map(str, sentences))
        return self.caption

    @lazy
    def label(self) -> int | None:
        return None if self.get("cls") is None else label_in(self["cls"])

    @lazy
    def fields(self) -> dict[str, Any]:
        """The fields of `json`, a table's other columns, joined columns, and other members that are short text."""
        fields = {name: value for name, value in plain_members(self).items() if name != self.caption_member}
        return fields | {name: value for name, value in self._json.items() if name not in _NO_FIELDS}

    @lazy
    def images(self) -> list[StoredImage]:
        """The images that its words are about, in order. A mask or a depth map beside them is not one."""
        return [StoredImage(data) for _, data in self.image_files]

    @lazy
    def image_files(self) -> list[tuple[str | None, bytes]]:
        """The bytes of `images`, each after the name of its member, or None if it lies inside a field."""
        if embedded := self._embedded_images():
            return [(None, data) for data in embedded]
        roles = self._roles
        if names := filled(self, roles.own + roles.numbered) or filled(self, roles.named):
            if len(names) > 1 and names[0] in roles.named:  # Their order cannot be told.
                raise missing(self, "jpg, or 0.jpg, 1.jpg, ... for several images,")
            return [] if self._has_blank_image() else [(name, image_bytes(self, name)) for name in names]
        if self._guessed_row is not None:
            held = list(map(image_or_name, image_names(self._guessed_row)))
            if named := [image for image in held if not isinstance(image, bytes)]:
                raise missing(self, f"the image {named[0]!r:.80}")
            return [(None, data) for data in held]
        if not self._is_conversation and any(self[name] is not None for name in roles.own):
            raise BadSample("unreadable image", "it is empty")
        return []

    @property
    def other_images(self) -> list[str]:
        """The members with images that are not among `images`, such as `depth.png` beside `jpg`."""
        named = filled(self, self._roles.named)
        is_the_image = len(named) == 1 and not filled(self, self._roles.own + self._roles.numbered)
        return [] if is_the_image else named

    @lazy
    def videos(self) -> list[StoredVideo]:
        """The videos that its words are about, in order. A loader reads their bytes only when they are asked for."""
        names = self.video_members
        if len(names) > 1 and not all(name.partition(".")[0].isdecimal() for name in names):  # Their order is unknown.
            raise missing(self, "mp4, or 0.mp4, 1.mp4, ... for several videos,")
        return list(map(self._video, names))

    @lazy
    def video_members(self) -> list[str]:
        """Those that hold its videos, read yet or not. Each may have its timeline beside it: `mp4` and `mp4.json`."""
        if isinstance(column := self.get("video"), bytes) and container_of(column):  # A table's.
            return ["video"]
        return [name for name in self._roles.videos if dict.get(self, name, b"") is not None]

    @lazy
    def annotation(self) -> Annotation | None:
        """The caption's boxes as they are stored, for a task that has its own thresholds for logits."""
        has_boxes = any(name in self for name in _ANNOTATION)
        return read_annotation(self, self.caption or "") if has_boxes else None

    @lazy
    def regions(self) -> list[Region]:
        """Each phrase with its marks, in the order of the text. Phrases may overlap in a caption."""
        if self.conversation:
            return self.conversation.regions()
        boxed = self.annotation.regions(self.caption or "") if self.annotation else []
        return with_points(boxed, self._field(POINTS), self.caption or "") if self.pointed else boxed

    @lazy
    def pointed(self) -> list[Region]:
        """A caption's phrases that have points, or that are said to have none, without their boxes."""
        return with_points([], stored, self.caption or "") if (stored := self._field(POINTS)) else []

    @lazy
    def problems(self) -> list[BadSample]:
        """All that `check` and the attributes raise, once each. Images are not decoded."""
        # Without words, nothing can be learned of a subject that is not there.
        subject = ["_is_whole", "images"] if self.kind in ("conversation", "document", "caption", "text") else []
        found: dict[str, BadSample] = {}
        for name in [*subject, "videos", "caption", "_understood_turns", "annotation", "pointed", "label", "fields"]:
            try:
                getattr(self, name)
            except BadSample as problem:
                found.setdefault(str(problem), problem)
        return list(found.values())

    @property
    def stands_alone(self) -> bool:
        """Whether it says itself what it needs, so that lacking the image or caption of its neighbours is no loss."""
        return self._is_conversation or self._recorded_kind == "text"

    def check(self, *, videos: bool = False) -> None:
        """Raise `BadSample` if it is about something that `images` lacks: a video, a PDF, an image that is only named.

        So it does for turns with a field that may mask or add text. A task that learns words calls this first, with
        `videos` if it takes those too. Other problems are raised by the attributes that the task reads.
        """
        self._check_media(videos)
        _ = self._understood_turns

    def only_image(self) -> StoredImage:
        """The image, for a task that takes exactly one. Any other sample raises `Skip`, as it does in `check`."""
        if (image := self._plain_image()) is not None:
            return image
        self._check_media(videos=False)
        if not (images := self.images):
            raise missing(self, "jpg (or png, jpeg, webp, ...)")
        if len(images) > 1:
            raise Skip("several images", f"it has {len(images)}, and the task takes one")
        return images[0]

    def replace(
        self,
        *,
        caption: str | None = _KEEP,
        messages: Sequence[Mapping[str, Any]] | None = _KEEP,
        regions: Sequence[Region] | None = _KEEP,
        images: Sequence[Medium | Image.Image | bytes] = _KEEP,
        fields: Mapping[str, Any] = _KEEP,
    ) -> "Sample":
        """A new sample with these in place of its own, in the form that `convert` stores.

        `messages` makes it a conversation, and `caption` alone a caption. Under a new caption a region stays only if
        its phrase is found there again, once.
        """
        has_new_words = caption is not _KEEP or messages is not _KEEP
        files = self._new_images(images, has_new_words)
        conversation = self._new_conversation(messages, caption, files)
        if conversation and regions is not _KEEP:
            raise UsageError("a conversation's regions are parts of its messages: replace those")
        if regions and regions is not _KEEP and not files:
            raise UsageError("regions need an image to lie on")
        text = self.caption if caption is _KEEP else caption
        regions = None if conversation or not files else self._new_regions(regions, text)

        # The members that are made anew, or no longer hold. All others stay as they are.
        gone = {*self._roles.json, *self._roles.own, *self._roles.numbered, UNJOINED}
        gone |= {*self._roles.named} - {*self.other_images} if images is _KEEP else {*self._roles.named}
        if regions is not _KEEP:
            gone |= {*_ANNOTATION}
        if fields is not _KEEP:
            gone |= plain_members(self).keys()
        else:
            fields = {name: value for name, value in self._json.items() if name not in (POINTS, EMBEDDED_IMAGES)}
        if regions is _KEEP and self.pointed:
            fields = {**fields, POINTS: self._field(POINTS)}
        if conversation and self._is_conversation:
            fields = without_turns(fields)
        if caption is not _KEEP:
            gone |= {ALL_CAPTIONS, *(name for name in self._roles.captions if isinstance(self[name], bytes | str))}

        made = to_members(
            images=files,
            videos=len(self.video_members),
            caption=text,
            regions=None if regions is _KEEP else regions,
            conversation=conversation,
            fields=fields,
            record_kind=True,
        )
        return new_sample({name: value for name, value in dict.items(self) if name not in gone} | made)

    def renamed(self, columns: Mapping[str, str]) -> "Sample":
        """With members under other names. `columns` maps the names that are wanted to those that are stored.

        Another `txt` is a new caption, as for `replace`, unless its own spans come with it.
        """
        kept = {name: value for name, value in dict.items(self) if name not in columns}
        sample = new_sample(kept | {wanted: self[stored] for wanted, stored in columns.items() if stored in self})
        if UNJOINED in self:
            sample[UNJOINED] = {name: value for name, value in self[UNJOINED].items() if name not in columns}
        if "txt" not in columns or "txt" not in sample or not columns.keys().isdisjoint(_ANNOTATION):
            return sample
        if (BOXES in sample or sample.pointed) and "txt" in self:
            return new_sample(sample | {"txt": self["txt"]}).replace(caption=sample.caption)
        return sample.replace(caption=sample.caption) if sample._is_conversation else sample

    def for_storing(self) -> "Sample":
        """The sample with members that mean the same once its joined columns can no longer be told from the rest."""
        if UNJOINED not in self:
            return self
        if self._document is not None:
            return Sample({name: value for name, value in self.items() if name != "txt"})
        if not (self._is_conversation or Sample(members(self))._is_conversation):
            return self
        # Turns that cannot be stored anew stay as they are.
        return Sample(self | self[UNJOINED]) if self._is_conversation and self.problems else self.replace()

    def _check_media(self, videos: bool) -> None:
        if self.video_members and not videos:
            raise BadSample("video", f"it has {self.video_members[0]}, and the task takes no video")
        _ = self._is_whole

    def _new_images(self, images: Sequence[Any], has_new_words: bool) -> list[tuple[str, bytes]]:
        if self._document is not None and not has_new_words:
            if images is not _KEEP:
                raise UsageError("a document's images lie among its sentences: give a caption or messages with them")
            return []
        if images is not _KEEP:
            return list(map(_image_file, images))
        self._check_media(videos=True)  # Or the new sample would no longer know that something is missing.
        return [(kind_of(name or "jpg"), data) for name, data in self.image_files]

    def _new_conversation(self, messages: Any, caption: Any, files: list[tuple[str, bytes]]) -> Conversation | None:
        if messages is _KEEP:
            return self._understood_turns if caption is _KEEP or caption is None else None
        if messages is None:
            return None
        if doubts := [problem for problem in self.problems if problem.reason == UNKNOWN_FIELD]:
            raise doubts[0]  # Messages that were made from its own would have lost the field.
        stored = self._guessed_row or (self._unjoined._json if self._is_conversation else {})
        row = {"messages": list(messages), "tools": stored.get("tools")}
        return parse_conversation(row, [StoredImage(data) for _, data in files], videos=len(self.video_members))

    def _new_regions(self, regions: Any, caption: str | None) -> Any:
        """Each with its span in the caption, or `_KEEP` where the stored boxes still hold."""
        if regions is not _KEEP:
            return [
                found_in(caption or "", region) or dataclasses.replace(region, span=None) for region in regions or ()
            ]
        if (BOXES in self or self.pointed) and caption != self.caption and not self._is_conversation:
            return [found for region in self.regions if (found := found_in(caption or "", region, is_new=True))]
        return _KEEP

    # What the members say, from which the attributes above are made.

    @lazy
    def _roles(self) -> MemberRoles:
        return member_roles(tuple(self))

    @lazy
    def _json(self) -> dict[str, Any]:
        name = next((name for name in self._roles.json if self[name] is not None), None)
        value = json_of(self, name) if name else {}
        return value if isinstance(value, dict) else {"json": value}

    @property
    def _unjoined(self) -> "Sample":
        """The sample as its shard holds it. Meanings are read from this, since joined columns are only data."""
        return self._without_joined if UNJOINED in self else self

    @lazy
    def _without_joined(self) -> "Sample":
        return Sample(members(self | self[UNJOINED]))

    def _field(self, name: str, default: Any = None) -> Any:
        """A field of `json` that few samples have. The member is parsed only if the name occurs in it."""
        stored = self.get("json")
        if self._roles.json and not (isinstance(stored, bytes) and name.encode() not in stored):
            with suppress(BadSample):
                return self._unjoined._json.get(name, default)
        return default

    @lazy
    def _recorded_kind(self) -> Any:
        return self._field(KIND)

    @lazy
    def _guessed_row(self) -> dict[str, Any] | None:
        """The turns of an old or foreign sample, in their own dialect. A caption with boxes outranks them."""
        stored = self._unjoined
        if not may_hold_turns(stored) or self._recorded_kind:
            return None
        with suppress(BadSample):  # `Writer` gives empty boxes to any sample whose neighbours have some.
            if "txt" in stored and stored.annotation and len(stored.annotation.corners):
                return None
        return conversation_row(stored)

    @lazy
    def _understood_turns(self) -> Conversation | None:
        return self._turns(ignored=())

    def _turns(self, ignored: Container[str]) -> Conversation | None:
        if not self._is_conversation:
            return None
        images, videos = self.images, len(self.video_members)
        if (row := self._guessed_row) is None:
            return Conversation.from_stored(self._unjoined._json, len(images), videos)
        conversation = parse_conversation(row, images, ignored, videos).checked(len(images), videos)
        if question_and_answer(row):
            check_prompt(row, conversation, ignored)
        return conversation

    @property
    def _is_conversation(self) -> bool:
        return self._recorded_kind == "conversation" or self._guessed_row is not None

    @lazy
    def _document(self) -> dict[str, Any] | None:
        if self._roles.own or self._unjoined.caption_member or self._is_conversation:
            return None
        is_document = isinstance(self._field("text_list"), list) or self._field("is_gpt") is not None
        return self._unjoined._json if is_document else None

    @lazy
    def _is_whole(self) -> bool:
        stored = members(self._unjoined)
        has_images = bool(self.images) or self._document is not None
        refuse_media(stored, has_images, bool(self.video_members))
        if not (has_images or self.video_members):
            refuse_unknown_media(stored)
            if not self._recorded_kind and not self._is_conversation:
                refuse_media(self._unjoined._json, has_images=False)
        return True

    def _plain_image(self) -> StoredImage | None:
        """A short cut for the usual sample: one image, beside nothing that could hold or name another medium."""
        others = self.keys() - _PLAIN
        if len(others) != 1 or (name := others.pop()) not in IMAGE_MEMBERS:
            return None
        data, fields = self[name], self.get("json", b"")
        if not (isinstance(data, bytes) and data and isinstance(fields, bytes)):
            return None
        return None if fields and (EMBEDDED_IMAGES.encode() in fields or may_hold_turns(self)) else StoredImage(data)

    def _video(self, name: str) -> StoredVideo:
        content: Any = dict.get(self, name, self.get(UNREAD, {}).get(name))  # `self[name]` would read it.
        if not isinstance(content, bytes | Unread):
            raise BadSample(UNREADABLE, f"{name} is a {type(content).__name__}, not bytes")
        stored = self.get(name + TIMELINE)
        timeline = Timeline.from_json(stored) if isinstance(stored, bytes) and b'"origin"' in stored else None
        if timeline and timeline.file_bytes != (content.size if isinstance(content, Unread) else len(content)):
            timeline = None  # Another video has been put in its place.
        return StoredVideo(content, timeline)

    def _embedded_images(self) -> list[bytes]:
        if self._document is not None and isinstance(entries := self._document.get("image_info"), list):
            return [image for entry in entries for image in images_in(entry) if image]
        return images_in({EMBEDDED_IMAGES: self._field(EMBEDDED_IMAGES)})

    def _has_blank_image(self) -> bool:
        """Version 0.1 stored one for a conversation without images."""
        row = self._guessed_row
        return row is not None and "json" in self and row.get("image", "") is None and not row.get("images")

    def _holds(self, attribute: str) -> bool:
        """Whether it has any, usable or not."""
        try:
            return getattr(self, attribute) not in (None, [])
        except BadSample as problem:
            return problem.reason != "unreadable json"


class _PartlyRead(Sample):
    """Its unread videos are members like any other, and asking for their values reads them.

    Other samples are spared these slower methods. `dict.items` gives only what is held.
    """

    def __iter__(self) -> Iterator[str]:
        names = dict.fromkeys([*super().__iter__(), *self[UNREAD]])
        return (name for name in names if name != UNREAD)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self[UNREAD]

    def __missing__(self, name: str) -> Any:
        return {} if name == UNREAD else self[UNREAD][name].give()

    def __delitem__(self, name: str) -> None:
        if name not in self[UNREAD] or super().__contains__(name):
            super().__delitem__(name)
        self[UNREAD] = {other: video for other, video in self[UNREAD].items() if other != name}

    def __or__(self, other: Any) -> Any:
        return _PartlyRead(dict(dict.items(self)) | other)

    get, keys, items, values = Mapping.get, Mapping.keys, Mapping.items, Mapping.values  # type: ignore[assignment]
    setdefault, __eq__, __ne__ = MutableMapping.setdefault, Mapping.__eq__, object.__ne__

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def pop(self, name: str, /, *default: Any) -> Any:
        if name not in self:
            return super().pop(name, *default)
        value = self[name]
        del self[name]
        return value


def new_sample(sample: RawSample) -> Sample:
    return _PartlyRead(dict.items(sample)) if UNREAD in sample else Sample(sample)


def as_sample(sample: RawSample) -> Sample:
    return sample if isinstance(sample, Sample) else new_sample(sample)


def image_of(sample: RawSample) -> bytes:
    """The sample's image, as stored bytes. Of several, it is the first."""
    if files := as_sample(sample).image_files:
        return files[0][1]
    raise missing(sample, "jpg (or png, jpeg, webp, ...)")


def caption_of(sample: RawSample, name: str = "txt") -> str:
    """The sample's caption, or the text of another member. Raises `BadSample` if there is none."""
    caption = as_sample(sample).caption if name == "txt" else text_of(sample, name)
    if caption is None:
        raise missing(sample, name)
    return caption


def boxes_of(sample: RawSample) -> list[tuple[str, Boxes]]:
    """Each phrase with its boxes on the first image: float32 `[n, 4]`, corners as fractions of the upright image.

    A sample without boxes gives an empty list, and a box that nothing ties to words has the phrase "".
    """
    regions = as_sample(sample).regions
    return [(region.phrase, region.boxes) for region in regions if region.image == 0 and len(region.boxes)]


def _image_file(image: Medium | Image.Image | bytes) -> tuple[str, bytes]:
    if isinstance(image, Image.Image):
        image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        return "png", buffer.getvalue()
    data = image.data if isinstance(image, Medium) else image
    if not isinstance(data, bytes):
        raise UsageError(f"an image must be one of a sample's, a PIL image or a file's bytes, not {image!r:.60}")
    suffix = StoredImage(data).header.format.lower()
    return (suffix if suffix in IMAGE_MEMBERS - {"jpeg"} else "jpg"), data
