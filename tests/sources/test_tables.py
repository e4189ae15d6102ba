"""Tables, however they were saved."""

import csv
import gzip
import io
import json

import pytest
import zstandard
from hypothesis import example, given
from hypothesis import strategies as st

import wdspipe
from tests.convert.helpers import converted, grounding, put, put_pictures, rejections
from wdspipe.convert import convert
from wdspipe.sources import Options
from wdspipe.sources.parsing import json_files
from wdspipe.sources.parsing.text_files import read_text
from wdspipe.sources.tables.table import TableFile

CLEAN = 'image,caption\nsub/a.jpg,"A café, ""open"""\nb.jpg,007\nb.jpg,NA\n'
ROWS = [
    {"image": "sub/a.jpg", "caption": 'A café, "open"'},
    {"image": "b.jpg", "caption": "007"},
    {"image": "b.jpg", "caption": "NA"},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
TABS = "".join(f"{row['image']}\t{row['caption']}\n" for row in ROWS)

SAVED = {
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16-big.csv": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf32.csv": CLEAN.encode("utf-32"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + CLEAN.replace(",", ";").replace("é;", "é,"),
    "pipes.csv": CLEAN.replace(",", " | ").replace("é | ", "é,"),
    "HEADER.CSV": CLEAN.replace("image,caption", " File Name , CAPTION"),
    "title.csv": "My photo captions, 2024\nimage\n\n" + CLEAN,
    "blank-rows.csv": "\n" + CLEAN.replace("\nb", "\n,\n\nb") + " \n",
    "empty-columns.csv": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "joined.csv": CLEAN.replace("007\n", "007\n\ufeffimage,caption\n"),
    "backslashes.csv": CLEAN.replace("sub/", ".\\sub\\"),
    "drive.csv": CLEAN.replace("sub/", "C:\\Users\\me\\sub\\"),
    "letter-case.csv": CLEAN.replace("sub/a.jpg", "SUB/A.JPG"),
    "no-suffix.csv": CLEAN.replace(".jpg", ""),
    "unknown-picture-column.csv": CLEAN.replace("image,", "shot,"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "unquoted.tsv": "image\tcaption\n" + TABS,
    "tokens.txt": TABS.replace(".jpg", ".jpg#0"),
    "lines.jsonl": LINES,
    "lines.json": ("\n" + LINES + "\n").encode("utf-16"),
    "lines.jsonl.zst": zstandard.compress(LINES.encode("utf-8-sig")),
    "pretty.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "array.json": json.dumps(ROWS, indent=1).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"version": 1.5, "tags": ["x"], "data": ROWS}),
    "lists.jsonl": [ROWS[0], {"image": "b.jpg", "captions": ["007", "", {"raw": "NA"}]}],
}


@pytest.fixture
def folder(tmp_path):
    put_pictures(tmp_path, "sub/a.jpg", "b.jpg")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_the_same_shard_however_it_was_saved(folder, name):
    clean, _ = converted(put(folder / "clean.csv", CLEAN), folder / "clean")
    assert [{"image": sample["json"]["image"], "caption": sample["txt"]} for sample in clean] == ROWS
    convert(put(folder / name, SAVED[name]), folder / "out", workers=1, strict=True)
    assert (folder / "out/shard-000000.tar").read_bytes() == (folder / "clean/shard-000000.tar").read_bytes()


def test_another_encoding_is_asked_for_by_name(folder):
    source = put(folder / "t.csv", CLEAN.encode("cp1252"))
    _, report = converted(source, folder / "out")
    (row,) = rejections(report)
    assert row["where"] == "t.csv, line 2" and "--encoding" in row["detail"]
    assert converted(source, folder / "named", encoding="cp1252")[0][0]["txt"] == ROWS[0]["caption"]


def test_a_stray_quote_or_comma_costs_no_other_row(folder):
    text = 'image,caption\nb.jpg,"never closed\nb.jpg,"two\nlines"\nb.jpg,one, two\nb.jpg,6" nails\nb.jpg\n'
    samples, report = converted(put(folder / "t.csv", text), folder / "out")
    assert [sample["txt"] for sample in samples] == ['"never closed', "two\nlines", '6" nails']
    assert [(row["where"], row["reason"]) for row in rejections(report)] == [
        ("t.csv, line 5", "too many cells"),
        ("t.csv, line 7", "no caption"),
    ]


def test_other_columns_are_kept_as_valid_json(folder):
    row = '{"image": "b.jpg", "text": "", "caption": 12, "score": NaN, "tags": {"a": [1]}}'
    (sample,), _ = converted(put(folder / "t.jsonl", row), folder / "out")
    assert (sample["txt"], sample["json"]) == ("12", {"image": "b.jpg", "text": "", "score": None, "tags": {"a": [1]}})


BOX = [20, 10, 120, 60]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.jsonl", [{"image": "b.jpg", "caption": " a cat ", "boxes": [BOX], "spans": [[2, 7]]}], "cat"),
        ("t.jsonl", [{"image": "b.jpg", "caption": "the left cat", "bbox": BOX}], "the left cat"),
        ("t.jsonl", [{"image": "b.jpg", "caption": "A woman, a Man", "boxes": [BOX], "phrases": ["man"]}], "Man"),
        ("t.jsonl", [{"image": "b.jpg", "objects": [{"bbox": BOX, "category": "cat"}]}], "cat"),
        ("t.csv", f'image,caption,boxes,spans\nb.jpg,a cat,"[{BOX}]","[(2, 5)]"', "cat"),
        ("t.csv", "filename,class,xmin,ymin,xmax,ymax\nb.jpg,cat,20,10,120,60", "cat"),
        ("t.csv", "filename;class;xmin;ymin;xmax;ymax\nb.jpg;cat;20,0;10,0;120,0;60", "cat"),
    ],
)
def test_boxes_are_tied_to_words(folder, name, content, expected):
    (sample,), _ = converted(put(folder / name, content), folder / "out", box_format="xyxy")
    assert grounding(sample) == [(expected, BOX)]


def test_boxes_in_a_late_row_give_every_sample_the_member(folder):
    rows = [ROWS[1]] * 150 + [{**ROWS[1], "boxes": [BOX], "box_format": "xyxy"}]
    samples, _ = converted(put(folder / "t.jsonl", rows), folder / "out")
    assert [sample["boxes.pyd"].shape for sample in samples] == [(0, 4)] * 150 + [(1, 4)]


def test_classes_are_numbered_in_sorted_order(folder):
    samples, _ = converted(put(folder / "t.csv", "path,label\nb.jpg,dog\nsub/a.jpg,cat"), folder / "out")
    assert [(sample["cls"], sample["json"]["label"]) for sample in samples] == [(1, "dog"), (0, "cat")]


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("t.jsonl", [{**ROWS[1], "boxes": [BOX]}], {}, "--box-format"),
        ("t.csv", "image,caption,xmin,ymin,xmax,ymax\nb.jpg,cat,20,10,120,60", {}, "--box-format"),
        ("t.csv", CLEAN, {"box_format": "xyxy"}, "no column of boxes"),
        ("t.csv", CLEAN, {"caption_column": "alt"}, "no column 'alt': it has image, caption"),
        ("t.csv", CLEAN, {"image_column": "shot"}, "no column 'shot': it has image, caption"),
        ("t.csv", "image,blurb\nb.jpg,x", {}, "--caption-column"),
        ("t.txt", "b.jpg\tone\t0.5", {}, "--caption-column.*image, #2, #3"),
        ("t.csv", 'file,class,x1,y1,x2,y2\nb.jpg,cat,0,0,"1,001",9', {"box_format": "xyxy"}, "not four numbers"),
        ("t.csv", "caption\na cat", {}, "no row names an image"),
        ("t.csv", "image,caption\n", {}, "no usable rows"),
        ("t.csv", "image,caption\nnone.jpg,x", {}, "missing image: 1.*--images"),
        ("t.csv", "url,caption\nhttps://example.invalid/a.jpg,x", {}, "img2dataset"),
        ("t.json", json.dumps(ROWS, indent=1)[:-20], {}, "not valid JSON, at line 12"),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-12], {}, "cut or corrupt"),
        ("t.jpg", b"\xff\xd8\xff\xe0\0\x10JFIF\0", {}, "is one image"),
        ("t.xlsx", b"PK\3\4", {}, "save it as CSV"),
        ("t.csv", CLEAN, {"format": "coco"}, "not valid JSON"),
        ("t.csv", CLEAN, {"format": "parquet"}, "neither parquet nor MDS"),
        ("t.csv", CLEAN, {"split": "val"}, "--split does not apply"),
    ],
)
def test_what_cannot_be_read_is_named(folder, name, content, settings, message):
    with pytest.raises(wdspipe.WdspipeError, match=message):
        convert(put(folder / name, content), folder / "out", workers=1, **settings)


def test_paths_stay_inside_the_image_folder(tmp_path):
    put_pictures(tmp_path, "private.jpg", "set/own.jpg", "set-other/near.jpg")
    (tmp_path / "set/link.jpg").symlink_to(tmp_path / "private.jpg")
    (tmp_path / "set/up").symlink_to(tmp_path)
    outside = ["../private.jpg", "..\\private.jpg", f"{tmp_path}/private.jpg", "link.jpg", "up/private.jpg"]
    names = [*outside, "../set-other/near.jpg", "own.jpg", f"{tmp_path}/set/own.jpg"]
    source = put(tmp_path / "set/t.jsonl", [{"image": name, "caption": "x"} for name in names])
    samples, report = converted(source, tmp_path / "out")
    assert [sample["json"]["image"] for sample in samples] == ["own.jpg"] * 2
    assert report.rejected == {"path outside the image folder": 6}
    assert len(converted(source, tmp_path / "allowed", allow_outside=True)[0]) == 8


VALUES = st.recursive(st.none() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=5)


@given(
    st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=5), st.sampled_from([None, 1]), st.integers(2, 9)
)
@pytest.mark.slow
def test_an_array_is_read_the_same_in_pieces_of_any_size(tmp_path_factory, rows, indent, piece):
    path = put(
        tmp_path_factory.getbasetemp() / "pieces.json", json.dumps({"n": 12345.5e10, "rows": rows}, indent=indent)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_HEAD_CHARACTERS", piece)
        assert [row for _, _, row in json_files.json_sections(path)] == rows


@pytest.mark.parametrize(("name", "text"), [("t.csv", CLEAN), ("t.jsonl", LINES)])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-be"])
def test_wide_text_without_a_mark_needs_its_encoding_named(folder, name, text, encoding):
    source = put(folder / name, text.encode(encoding))
    with pytest.raises(wdspipe.DataError, match="--encoding"):
        convert(source, folder / "out", workers=1)
    samples, _ = converted(source, folder / "out", encoding=encoding)
    assert [sample["txt"] for sample in samples] == [row["caption"] for row in ROWS]


def test_a_mark_overrides_the_option_and_padding_is_no_text(tmp_path):
    assert read_text(put(tmp_path / "a.txt", "café".encode("utf-8-sig")), "cp1252") == "café"
    assert read_text(put(tmp_path / "a.txt", b"a cat on a mat" + bytes(10))) == "a cat on a mat"


AWKWARD = ['"', ",", ";", "|", "\t", "\n", "\r\n", "\r", " ", "\\", "a.jpg", "https://example.com/dog", "image", "é"]
CELLS = st.lists(st.sampled_from([*AWKWARD, "caption", "{", "[", "#1", "\u2028"]), max_size=8).map("".join)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.permutations(["image", "caption", "note"]),
)
@example([(",", ",image")], ";", csv.QUOTE_MINIMAL, ["image", "caption", "note"])
def test_valid_csv_is_read_as_it_was_written(tmp_path_factory, cells, separator, quoting, names):
    rows = [{"image": f"{n}.jpg", "caption": caption, "note": note} for n, (caption, note) in enumerate(cells)]
    writer = csv.DictWriter(text := io.StringIO(), names, delimiter=separator, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    path = put(tmp_path_factory.getbasetemp() / "round.csv", text.getvalue().encode())
    assert [row for _, row in TableFile(path, Options()).rows()] == rows


@pytest.mark.parametrize(
    ("header", "note"), [("image,caption,label,score,note", " as is "), ("image, caption, label, score, note", "as is")]
)
def test_only_a_columns_meaning_or_a_padded_header_drops_spaces(folder, header, note):
    table = f'{header}\n b.jpg , a cat , pet , 0.5 , as is \nb.jpg, "a cat, asleep" ,pet,1,\n'
    (first, second), _ = converted(put(folder / "t.csv", table), folder / "out")
    assert (first["txt"], second["txt"]) == ("a cat", "a cat, asleep")
    assert first["json"] == {"image": "b.jpg", "label": "pet", "score": 0.5, "note": note}


NESTED = st.recursive(
    CELLS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(CELLS, inner), max_leaves=4
)


@given(st.lists(NESTED, min_size=1, max_size=4), st.sampled_from([None, 0, 2]), st.sampled_from([".json", ".jsonl"]))
@pytest.mark.slow
def test_valid_json_is_read_as_it_was_written(tmp_path_factory, values, indent, suffix):
    rows = [{"value": value, "image": "a.jpg"} for value in values]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    texts = [json.dumps(rows, indent=indent), "\n".join(lines), "[\n" + ",\n".join(lines) + "\n]"]
    texts += ['{"rows": [\n' + ",\n".join(lines) + "\n]}", '{"rows": [\n' + "\n,\n".join(lines) + "]}"]
    texts += ["\n".join(json.dumps(row, indent=indent) for row in rows), "[\n" + ",".join(lines) + "\n]"]
    for text in texts:
        path = put(tmp_path_factory.getbasetemp() / f"round{suffix}", text)
        assert [row for _, row in json_files.json_rows(path)] == rows, text


@pytest.mark.parametrize("first", ['{"image": "b.jpg", "capt', "[1, 2]", "rows:"])
def test_a_bad_first_line_of_json_costs_only_itself(folder, first):
    samples, report = converted(put(folder / "t.jsonl", f"{first}\n{LINES}"), folder / "out")
    assert (len(samples), report.rejected.total()) == (3, 1)


def test_lines_that_begin_badly_under_a_documents_name_are_refused(folder):
    with pytest.raises(wdspipe.DataError, match="not valid JSON, at line 2"):
        convert(put(folder / "t.json", f'{{"image": "b.jpg", "capt\n{LINES}'), folder / "out", workers=1)


@pytest.mark.parametrize("form", ["{0}\n{0}", "[{0}, {0}]", '{{"rows": [{0}, {0}]}}'])
def test_json_keeps_what_strict_parsers_refuse_or_change(tmp_path, form):
    text = '{"score": NaN, "note": "a\tb \\ud83d", "id": 123456789012345678901234}'
    rows = [row for _, row in json_files.json_rows(put(tmp_path / "t.json", form.format(text)))]
    assert [(str(row["score"]), row["note"], row["id"]) for row in rows] == [
        ("nan", "a\tb \ud83d", 123456789012345678901234)
    ] * 2


def test_a_repeated_header_makes_no_titles_of_rows_whose_names_lack_a_suffix(folder):
    samples, _ = converted(put(folder / "t.csv", "image,caption\nb,one\nimage,caption\nb,two\n"), folder / "out")
    assert [sample["txt"] for sample in samples] == ["one", "two"]


def test_every_line_is_a_sample_or_is_counted(folder):
    source = put(folder / "t.txt", "My captions\nb.jpg#0 no tab\nb.jpg#1\tone\nb.jpg#2\ttwo\n")
    samples, report = converted(source, folder / "out")
    assert [sample["txt"] for sample in samples] == ["one", "two"]
    assert [row["where"] for row in rejections(report)] == ["t.txt, line 2"]
    assert report.left_out == {"title lines above the table in t.txt": 1}


def test_quotes_that_may_have_swallowed_a_row_reject_it_unless_the_column_is_named(folder):
    source = put(folder / "t.tsv", 'b.jpg\t"nails\nb.jpg\tof 6"\nb.jpg\tscrews\n')
    assert converted(source, folder / "out")[1].rejected == {"row within a caption": 1}
    assert converted(source, folder / "all", caption_column="caption")[1].samples == 2


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0.31", "2", "", "-1.5e-05", "NaN"], [0.31, 2, None, -1.5e-05, None]),
        (["0,31", "1,234"], [0.31, 1.234]),
        (["1,234", "5"], None),
        (["007", "8"], None),
        (["1", "one"], None),
        (["12e45", "1"], None),
        (["1234567890123456789012", "1"], None),
    ],
)
def test_a_column_of_numbers_is_stored_as_numbers(folder, cells, expected):
    text = "image;caption;score\n" + "".join(f"b.jpg;7;{cell}\n" for cell in cells)
    samples, _ = converted(put(folder / "t.csv", text), folder / "out")
    assert [(s["txt"], s["json"]["score"]) for s in samples] == [("7", value) for value in expected or cells]


SPLIT = [("sub/a.jpg", "one", "train"), ("b.jpg", "two", "test"), ("b.jpg", "three", "restval")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "image,caption,Split\n" + "".join(",".join(row) + "\n" for row in SPLIT)),
        (
            "karpathy.json",
            json.dumps({"images": [{"filename": i, "split": s, "sentences": [{"raw": c}]} for i, c, s in SPLIT]}),
        ),
    ],
)
def test_a_column_of_splits(folder, name, content):
    source = put(folder / name, content)
    samples, report = converted(folder, folder / "out", split="train,restval")
    assert [sample["txt"] for sample in samples] == ["one", "three"]
    assert report.left_out == {"rows of other splits": 1}
    assert convert(source, folder / "all", workers=1).sides == {"train": 1, "test": 1, "restval": 1}
    with pytest.raises(wdspipe.UsageError, match=r"--split .*train \(1\), test"):
        convert(source, folder / "none", split="val", workers=1)


def test_karpathys_folder_tells_images_of_one_name_apart(folder):
    put_pictures(folder, "a.jpg", "val2014/c.jpg")
    places = [("sub", "a.jpg"), ("val2014", "c.jpg"), ("gone", "b.jpg")]
    source = put(folder / "t.jsonl", [{"filepath": path, "filename": name, "caption": "x"} for path, name in places])
    assert [s["json"]["image"] for s in converted(source, folder / "out")[0]] == ["sub/a.jpg", "c.jpg", "b.jpg"]


def test_no_list_of_a_json_object_vanishes(folder):
    source = put(folder / "t.json", json.dumps({"train": ROWS[:1], "test": ROWS[1:], "notes": [{"a": 1}]}))
    samples, report = converted(source, folder / "out", split="test")
    assert [sample["txt"] for sample in samples] == ["007", "NA"]
    assert (report.left_out, report.rejected) == ({"rows of other splits": 1}, {"row of another list": 1})


def test_a_row_keeps_all_its_images(folder):
    source = put(folder / "t.jsonl", [{"file_name": ["sub/a.jpg", "b.jpg"], "text": "before and after"}])
    (sample,), _ = converted(source, folder / "out")
    assert sample["json"]["images"] == ["sub/a.jpg", "b.jpg"]
    assert [image.data for image in wdspipe.Sample(sample).images] == [
        (folder / name).read_bytes() for name in ("sub/a.jpg", "b.jpg")
    ]


def test_near_misses_are_stated(folder):
    text = "image,label,score\nb.jpg,cat,1\nb.jpg,Cat.,2\nb.jpg,dog,#DIV/0!\n"
    _, report = converted(put(folder / "t.csv", text), folder / "out")
    assert "score stays text, since '#DIV/0!'" in report.assumed[0] and "['Cat.', 'cat']" in report.assumed[1]


@pytest.mark.parametrize(("separator", "caption", "span"), [(",", "  a cat", [4, 7]), (", ", "a cat", [2, 5])])
def test_spans_count_the_spaces_of_a_cell_unless_all_are_padded(folder, separator, caption, span):
    rows = [["image", "caption", "boxes", "spans"], ["b.jpg", caption, f'"{BOX}"', f'"{span}"']]
    (sample,), _ = converted(
        put(folder / "t.csv", "\n".join(map(separator.join, rows))), folder / "o", box_format="xyxy"
    )
    assert grounding(sample) == [("cat", BOX)]
