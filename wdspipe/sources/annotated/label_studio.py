"""Label Studio's JSON and JSON-MIN exports: tasks with an image's URL, and results in percent of its sides."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from wdspipe.errors import BadSample
from wdspipe.shards.class_folders import is_image_name
from wdspipe.shards.tables.roles import items_in
from wdspipe.sources.annotated.objects import Objects, check_box, number
from wdspipe.sources.base import Record
from wdspipe.sources.layout import ROW_FAULTS, RowLayout, required_caption, stated_size, without
from wdspipe.sources.parsing.json_files import TableRow, sound_rows
from wdspipe.storage.urls import without_signatures

_LISTS = ("annotations", "completions", "predictions")
_OF_A_REGION = "x y width height rotation points closed radiusX radiusY rle format text choices rating taxonomy"
_OF_A_RESULT = "id type value to_name from_name original_width original_height image_rotation".split()
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class LabelStudio(RowLayout):
    name = "label-studio"
    read_fields = "data result annotations completions"
    reads = RowLayout.reads | {"image_column"}

    def fits(self) -> bool:
        row = self.first_row
        if isinstance(row.get("data"), dict):
            return any(isinstance(row.get(name), list) for name in _LISTS) and "image" not in row
        is_upload = "annotation_id" in row and any(str(value).startswith("/data/") for value in row.values())
        return not self.options.box_column and bool(_minimal_regions(row) or (is_upload and "caption" in row))

    def parse(self, row: TableRow) -> Iterator[Record]:
        """A project without regions is one of captions: each text that was typed is one."""
        url, results, others = self._url(row), *_results(row)
        name = self._locate(url)
        if len(self._urls[name]) > 1:
            raise BadSample("ambiguous image", f"{name} is the end of several URLs")
        targets = {one["to_name"] for one in results if one.get("to_name") and _is_region(one.get("value") or {})}
        if len(targets) > 1 or any(_data(row).get(target, url) != url for target in targets):
            where = " and ".join(sorted(targets))
            raise BadSample("ambiguous image", f"its regions lie on {where} (see --image-column)")
        self.account.see(f"data.{name}" for name, value in _data(row).items() if value != url and "data" in row)
        for annotation in row.get("annotations") or ():
            self.account.see(f"annotations.{name}" for name in without(annotation, "result"))
        self.account.see(f"result.{name}" for result in results for name in without(result, *_OF_A_RESULT))
        info = {"id": row.get("id"), "data": _data(row), "result": [_without_mask(result) for result in results]}
        info = without_signatures(info)  # An export from cloud storage signs its URLs.
        notes = {"further annotations of a task left out, for its ground truth or its latest": others}
        if not self._has_regions:
            texts = [text for result in results for text in items_in(result["value"].get("text") or None)]
            if not texts:
                raise BadSample("no caption", "it has neither regions nor text")
            yield from (Record(image=name, caption=required_caption(text), info=info, notes=notes) for text in texts)
            return

        sizes = (stated_size(result, "original_width", "original_height") for result in results)
        size = next(filter(None, sizes), None)
        regions: dict[object, TableRow] = defaultdict(dict)
        for position, result in enumerate(results):  # A region's shape, label and text may be results of their own.
            regions[result.get("id") or position] |= result.get("value") or {}
        objects = Objects()
        objects.notes.update(notes)
        for region in regions.values():
            if _is_region(region):
                geometry = {name: region[name] for name in region if not name.endswith("labels")}
                check_box(geometry, _OF_A_REGION, self.options)
            _add(region, size, objects)
        # `image_rotation` turns only the editor's view: regions are saved for the image as it is.
        yield objects.record(name, "xyxy" if size else "xyxy-fraction", size, info)

    def _url(self, row: TableRow) -> str:
        data = _data(row)
        if self.options.image_column:
            return str(data[self.options.image_column])
        texts = {name: value for name, value in data.items() if isinstance(value, str)}
        urls = [texts["image"]] if "image" in texts else [url for url in texts.values() if is_image_name(_path(url))]
        if len(urls) != 1:
            raise BadSample("missing image", "name the field of the task's data with --image-column")
        return urls[0]

    def _locate(self, url: str) -> str:
        """The longest end of the URL that names a file, which may lack the prefix that an upload gets."""
        words = [word for word in _path(url).split("/") if word]
        ends = ["/".join(words[start:]) for start in range(len(words))]
        for name in [*ends, *(_UPLOAD_PREFIX.sub("", word) for word in words[-1:])]:
            with suppress(BadSample):
                return self.resolver.find(name)[1]
        if words and any(map(os.path.isfile, self.options.images)):  # An archive is searched later, by name.
            return words[-1]
        raise BadSample("missing image", f"{url:.200}: nothing is downloaded, so name the images' folder with --images")

    @cached_property
    def _urls(self) -> dict[str, set[str]]:
        """Those that lead to each image file."""
        urls = defaultdict(set)
        for row in sound_rows(self.rows()):
            with suppress(*ROW_FAULTS):  # A faulty task is rejected in its turn.
                _results(row)  # One without an annotation claims no image.
                urls[self._locate(self._url(row))].add(_path(self._url(row)))
        return urls

    @cached_property
    def _has_regions(self) -> bool:
        for row in sound_rows(self.rows()):
            with suppress(*ROW_FAULTS):
                if any(_is_region(result.get("value") or {}) for result in _results(row)[0]):
                    return True
        return False


def _data(row: TableRow) -> TableRow:
    return row["data"] if isinstance(row.get("data"), dict) else without(row, *_minimal_regions(row))


def _path(url: str) -> str:
    """Local storage has the path in the query: `/data/local-files/?d=photos/a.jpg`."""
    if not url.startswith("/data/") and "://" not in url:
        return url.replace("\\", "/")
    parts = urlsplit(url)
    return (parse_qs(parts.query.replace("+", "%2B")).get("d") or [unquote(parts.path)])[0].replace("\\", "/")


def _minimal_regions(row: TableRow) -> dict[str, list[TableRow]]:
    """JSON-MIN has each control's regions in a field of the task."""
    return {
        name: value
        for name, value in row.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and "original_width" in value[0]
        if _is_region(value[0])
    }


def _results(row: TableRow) -> tuple[list[TableRow], int]:
    """The results of the task's ground truth, or else of its latest annotation, and how many others it has."""
    if not isinstance(row.get("data"), dict):
        sizes = ("original_width", "original_height")
        regions = [region for listed in _minimal_regions(row).values() for region in listed]
        if not regions and not row.get("annotation_id"):
            raise BadSample("not annotated")
        # Each control repeats a region's shape, with its labels or without.
        named = [_shape(region) for region in regions if _labels(region)]
        regions = [region for region in regions if _labels(region) or _shape(region) not in named]
        results = [{"value": without(one, *sizes)} | {name: one.get(name) for name in sizes} for one in regions]
        return results + ([{"value": {"text": row["caption"]}}] if row.get("caption") else []), 0
    done = [one for one in row.get("annotations") or row.get("completions") or () if not one.get("was_cancelled")]
    if not done:
        raise BadSample("not annotated", "predictions are not read" if row.get("predictions") else "")
    chosen = max(reversed(done), key=lambda one: (bool(one.get("ground_truth")), str(one.get("updated_at") or "")))
    return chosen["result"], len(done) - 1


def _is_region(value: TableRow) -> bool:
    return not value.keys().isdisjoint(("x", "points", "rle"))


def _labels(region: TableRow) -> list[Any]:
    return [label for name, value in region.items() if name.endswith("labels") for label in items_in(value or None)]


def _shape(region: TableRow) -> list[Any]:
    return [region.get(name) for name in ("x", "y", "width", "height", "points")]


def _without_mask(result: TableRow) -> TableRow:
    return result | {"value": without(result.get("value") or {}, "rle")}


def _add(region: TableRow, size: tuple[float, float] | None, objects: Objects) -> None:
    """A region with several labels gives a box for each. One with none goes by its text."""

    def point(x: Any, y: Any) -> tuple[float, float]:
        width, height = size or (1, 1)
        return number(x) * width / 100, number(y) * height / 100

    is_box = region.keys() >= {"x", "y", "width", "height"}
    if not (is_box or "radiusX" in region or "points" in region):
        objects.leave_out("key points and masks" if _is_region(region) else "choices, texts and relations")
        return
    degrees = number(region.get("rotation") or 0)
    if degrees and not size:
        raise BadSample("bad box", "it is turned, and the image's size is not stated")
    for label in _labels(region) or items_in(region.get("text") or None) or [None]:
        if "points" in region:
            objects.enclose(label, [point(*pair) for pair in region["points"]], "polygons")
            continue
        x, y = point(region["x"], region["y"])
        if not is_box:  # An ellipse is placed by its centre, although the manual says by its corner.
            objects.add_ellipse(label, x, y, point(region["radiusX"], region["radiusY"]), degrees)
        else:
            width, height = point(region["width"], region["height"])
            objects.add_turned(label, [x, y, x + width, y + height], (x, y), degrees)
