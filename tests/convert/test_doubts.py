"""What a source leaves open is rejected or refused, with the option that settles it."""

import io
import json

import pytest
from PIL import Image

import wdspipe
from tests.convert.helpers import converted, grounding, put, put_pictures

BOX = [10, 20, 30, 40]


def turned_photo():
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.new("RGB", (200, 100)).save(buffer := io.BytesIO(), "JPEG", exif=exif)
    return buffer.getvalue()


def test_boxes_on_a_turned_image_need_their_frame(tmp_path):
    put_pictures(tmp_path, "plain.jpg")
    put(tmp_path / "turned.jpg", turned_photo())
    rows = [{"image": name, "caption": "a dog", "boxes": [BOX]} for name in ("plain.jpg", "turned.jpg")]
    source = put(tmp_path / "rows.jsonl", rows)
    samples, report = converted(source, tmp_path / "out", box_format="xyxy")
    assert len(samples) == 1 and "--box-frame" in report.examples[0]
    for frame, box in (("upright", BOX), ("stored", [170, 60, 190, 80])):
        samples, _ = converted(source, tmp_path / frame, box_format="xyxy", box_frame=frame)
        assert grounding(samples[1]) == [("a dog", box)]


VOC = "<annotation><object><name>dog</name><bndbox><xmin>11</xmin><ymin>21</ymin><xmax>30</xmax><ymax>40</ymax>"
CREATEML = {"label": "dog", "coordinates": {"x": 20, "y": 30, "width": 20, "height": 20}}
VIA = {"shape_attributes": {"name": "rect", "x": 10, "y": 20, "width": 20, "height": 20}}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "0 0.1 0.3 0.1 0.2"),
        ("a.xml", VOC + "</bndbox></object></annotation>"),
        ("createml.json", [{"image": "a.jpg", "annotations": [CREATEML]}]),
        ("via.json", {"a": {"filename": "a.jpg", "regions": [VIA | {"region_attributes": {"name": "dog"}}]}}),
    ],
    ids=["yolo", "voc", "createml", "via"],
)
def test_the_boxes_of_annotation_tools_are_of_the_upright_image(tmp_path, name, content):
    put(tmp_path / "set/a.jpg", turned_photo())
    put(tmp_path / "set" / name, content)
    put(tmp_path / "set/classes.txt", "dog")
    (sample,), _ = converted(tmp_path / "set", tmp_path / "out")
    assert grounding(sample) == [("dog", BOX)]


@pytest.mark.parametrize(
    ("settings", "spans", "rejected"),
    [
        ({}, [], {"repeated phrase": 1, "phrase not found": 1}),
        ({"first_mention": True}, [[[2, 5], [10, 13]]], {"phrase not found": 1}),
        ({"drop_bad_boxes": True}, [[[10, 13]], [[2, 5]]], {}),
    ],
)
def test_a_phrase_needs_one_place_in_its_caption(tmp_path, settings, spans, rejected):
    put_pictures(tmp_path, "a.jpg")
    cases = {"a hot dog for a dog": ["dog", "hot dog"], "a cat, an owl, a cat": ["cat", "owl"], "a cat": ["cat", "owl"]}
    rows = [{"image": "a.jpg", "caption": text, "boxes": [BOX] * 2, "phrases": names} for text, names in cases.items()]
    samples, report = converted(put(tmp_path / "rows.jsonl", rows), tmp_path / "out", box_format="xyxy", **settings)
    assert [sample["spans.pyd"].tolist() for sample in samples] == [[[16, 19], [2, 9]], *spans]
    assert report.rejected == rejected


def test_qwen_s_pixels_are_the_files_or_those_of_a_stated_resize(tmp_path):
    put_pictures(tmp_path, "a.jpg", size=(400, 200))
    answer = json.dumps([{"bbox_2d": [14, 14, 70, 28], "label": "dog"}])
    source = put(tmp_path / "rows.jsonl", [{"image": "a.jpg", "question": "Find it.", "answer": answer}])
    with pytest.raises(wdspipe.UsageError, match="--box-pixels"):
        converted(source, tmp_path / "out", box_style="qwen2.5-vl", box_pixels=3)
    for pixels, (width, height) in ((None, (400, 200)), (10_000, (140, 56))):
        converted(source, tmp_path / str(pixels), box_style="qwen2.5-vl", box_pixels=pixels)
        (sample,) = wdspipe.read(tmp_path / str(pixels))
        assert sample.regions[0].boxes[0] == pytest.approx([14 / width, 14 / height, 70 / width, 28 / height], abs=1e-5)


def test_a_coco_caption_with_a_box_is_of_that_region(tmp_path):
    put_pictures(tmp_path, "a.jpg")
    annotations = [{"id": 1, "image_id": 1, "caption": "a red door", "bbox": [10, 20, 20, 20]}]
    source = put(tmp_path / "dense.json", {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": annotations})
    (sample,), _ = converted(source, tmp_path / "out")
    assert grounding(sample) == [("a red door", BOX)]
