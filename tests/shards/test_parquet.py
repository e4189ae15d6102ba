import io
import json
import os
import random
import sys
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.shards.in_place import check_contract, content, scanned, served, uploaded
from tests.support import picture, write_tar
from wdspipe.errors import NotFoundError, UsageError
from wdspipe.shards import recent
from wdspipe.shards.finding import locate as locating
from wdspipe.shards.finding.build_index import save_file_list
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.members import IMAGE_SUFFIXES
from wdspipe.shards.tables import parquet
from wdspipe.shards.tables.roles import unloaded_subject

RED, BLUE = picture(), picture(colour="blue")


def write(path, columns, metadata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, **options)
    return path


def numbered(path, rows=300, **options):
    """Three row groups, with 2 kB that cannot be compressed in each picture."""
    draw = random.Random(0)
    columns = {"image": [draw.randbytes(2000) for _ in range(rows)], "text": [str(i) for i in range(rows)]}
    return write(path, columns, **{"row_group_size": 100, **options})


def members(path, needed=None):
    samples, damage = scanned(path, needed=needed)
    assert not damage
    return [{name: value for name, value in sample.items() if not name.startswith("__")} for sample in samples]


def test_the_real_sets_load(data):
    sprites = members(data / "parquet-image-struct")
    assert len(sprites) == 49
    assert {Image.open(io.BytesIO(sample["jpg"])).size for sample in sprites} == {(64, 64)}
    assert all(sample["txt"] for sample in sprites)
    demo = members(data / "parquet-image-bytes-list")  # Its `images` column holds names, not pictures.
    assert sorted(Image.open(io.BytesIO(sample["jpg"])).format for sample in demo) == ["JPEG", "JPEG", "PNG"]
    assert all(sample["txt"].startswith(b"<__dj__image>") for sample in demo)


def test_every_way_of_reading_agrees(tmp_path):
    (shard,) = locate(numbered(tmp_path / "a.parquet"))
    assert (shard.count, shard.indexed, shard.fields) == (300, False, {"jpg": 300, "txt": 300})
    check_contract(shard)


def test_random_access_stays_within_its_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "recent", recent.Recent(300_000))
    monkeypatch.setattr(parquet, "CAPACITY_BYTES", 300_000)
    (shard,) = locate(numbered(tmp_path / "a.parquet", rows=1000, row_group_size=1000))
    before = pa.total_allocated_bytes()
    for position in random.Random(1).sample(range(1000), 40):
        assert shard.take([position])[0]["txt"] == b"%d" % position
    assert pa.total_allocated_bytes() - before < 600_000


@pytest.mark.parametrize(
    "column",
    [
        {"image": [RED]},
        {"Image": [{"bytes": RED, "path": None}]},
        {"images": [[RED]]},
        {"images": [[None, {"bytes": RED, "path": None}]]},
        {"img": pa.array([RED], pa.large_binary())},
    ],
)
def test_the_picture_in_each_shape(column, tmp_path):
    assert members(write(tmp_path / "a.parquet", column)) == [{"jpg": RED}]


def test_a_list_of_images_gives_them_all(tmp_path):
    path = write(tmp_path / "a.parquet", {"images": [[RED, BLUE, RED]]})
    assert members(path) == [{"jpg": RED, "1.jpg": BLUE, "2.jpg": RED}]


def described(**features):
    return {"huggingface": json.dumps({"info": {"features": features}})}


@pytest.mark.parametrize(
    ("columns", "metadata"),
    [
        ({"image_2": [BLUE], "image_1": [RED], "image_3": pa.array([None], pa.binary())}, None),
        ({"image": [RED], "images": [[RED, BLUE]]}, None),
        ({"image": pa.array([None], pa.binary()), "images": [[RED, BLUE]]}, None),
        ({"pages": [[RED, BLUE]]}, described(pages={"_type": "List", "feature": {"_type": "Image"}})),
    ],
)
def test_a_row_gives_all_its_images_from_any_columns(columns, metadata, tmp_path):
    assert members(write(tmp_path / "a.parquet", columns, metadata), {"jpg"}) == [{"jpg": RED, "1.jpg": BLUE}]


GONE = {"bytes": None, "path": "gone"}


@pytest.mark.parametrize("needed", [None, {"jpg", "txt"}])
@pytest.mark.parametrize(
    ("columns", "metadata", "kind"),
    [
        ({"image": ["a.jpg"]}, None, "image"),
        ({"jpg": ["a"]}, None, "image"),
        ({"image_id": [7]}, None, "image"),
        ({"image": [GONE]}, None, "image"),
        ({"images": [[{"bytes": RED, "path": "here"}, GONE]]}, None, "image"),
        ({"video": [GONE], "image": [RED]}, None, "video"),
        ({"clip": [{"bytes": b"frames", "path": None}]}, described(clip={"_type": "Video"}), "video"),
        ({"pdf": [b"%PDF-1.4"]}, None, "document"),
        ({"image": [RED], "video": pa.array([None], pa.binary()), "image_id": [7]}, None, None),
        ({"url": ["https://example.com/paper.pdf"]}, None, None),
    ],
)
def test_a_row_shows_what_its_caption_is_about(columns, metadata, kind, needed, tmp_path):
    (row,) = members(write(tmp_path / "a.parquet", {**columns, "caption": ["a.jpg"]}, metadata), needed)
    found = unloaded_subject(row, has_images="jpg" in row)
    assert (found and found[0]) == kind


def test_a_prompt_is_the_caption_and_keeps_its_name(tmp_path):
    assert members(write(tmp_path / "a.parquet", {"Prompt": ["p"]})) == [{"txt": b"p", "Prompt": b"p"}]


def test_partitions_give_their_columns_and_distinct_keys(tmp_path):
    table = pa.table({"image": [RED] * 4, "label": [0, 0, 1, 1], "place": ["a/b", "c", "c", None], "y": [2024] * 4})
    pq.write_to_dataset(table, tmp_path, ["y", "place", "label"], basename_template="part-{i}.parquet")
    samples, _ = scanned(tmp_path)
    assert sorted((s["cls"], s.get("place", b""), s["y"]) for s in samples) == [
        (b"0", b"a/b", 2024),
        (b"0", b"c", 2024),
        (b"1", b"", 2024),
        (b"1", b"c", 2024),
    ]
    assert len({sample["__key__"] for sample in samples}) == 4
    assert [sample["cls"] for sample in members(tmp_path, {"cls"})] == [sample["cls"] for sample in samples]
    check_contract(locate(tmp_path)[0])


def test_the_caption_is_the_first_that_is_not_empty(tmp_path):
    columns = {"TEXT": ["x", "y", "z", None], "captions": [["a", "b"], ["", " "], None, []]}
    found = members(write(tmp_path / "a.parquet", columns))
    assert [sample.get("txt") for sample in found] == [b"a", b"y", b"z", None]
    assert found[0]["captions"] == ["a", "b"]


def test_other_columns_keep_their_names_and_nulls_are_absent(tmp_path):
    columns = {
        "__key__": ["own", None],
        "note": ["é", None],
        "mask": [{"bytes": BLUE, "path": "m.png"}, None],
        "day": [date(2020, 1, 2), None],
        "objects": [{"bbox": [[1, 2, 3, 4]]}, None],
        "json": [{"a": 1}, None],
        "jpg": ["a/path.jpg", "b.jpg"],
    }
    first, second = content(scanned(write(tmp_path / "a.b.parquet", columns))[0])
    expected = {"note": "é".encode(), "mask": BLUE, "day": date(2020, 1, 2), "objects": {"bbox": [[1, 2, 3, 4]]}}
    assert first == {"__key__": "own", "json": b'{"a": 1}', "jpg.path": b"a/path.jpg", **expected}
    assert second == {"__key__": "a_b-000001", "jpg.path": b"b.jpg"}
    assert locate(tmp_path)[0].position_of("own") == 0


def test_labels_classes_and_pictures_that_hugging_face_marked(tmp_path):
    features = {"scan": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    columns = {"scan": [{"bytes": RED, "path": "r.jpg"}] * 2, "label": [1, -1]}
    path = write(tmp_path / "a.parquet", columns, {"huggingface": json.dumps({"info": {"features": features}})})
    assert members(path) == [{"jpg": RED, "scan.path": b"r.jpg", "cls": b"1"}, {"jpg": RED, "scan.path": b"r.jpg"}]
    assert locate(path)[0].classes == ["cat", "dog"]


def test_a_path_without_bytes_is_followed_only_inside_the_folder(tmp_path):
    paths = ["in.jpg", str(tmp_path / "set/in.jpg"), "../out.jpg", str(tmp_path / "out.jpg"), "gone.jpg", "x" * 999]
    path = write(tmp_path / "set/a.parquet", {"image": [{"bytes": None, "path": path} for path in paths]})
    (tmp_path / "set/in.jpg").write_bytes(RED)
    (tmp_path / "out.jpg").write_bytes(BLUE)
    assert [sample.get("jpg") for sample in members(path)] == [RED, RED, None, None, None, None]


def test_needed_names_choose_the_members_and_fields_say_what_there_is(tmp_path):
    path = write(tmp_path / "a.parquet", {"image": [RED], "edited": [BLUE], "caption": ["c"], "score": [0.5]})
    assert members(path, {*IMAGE_SUFFIXES, "boxes.pyd"}) == [{"jpg": RED}]
    assert members(path, {"edited", "image", "caption"}) == [{"edited": BLUE, "image": RED, "caption": b"c"}]
    shards = locate(path)
    assert content(scanned(shards, needed={"cls"})[0]) == [{"__key__": "a-000000"}]
    assert list(shards[0].fields) == ["jpg", "txt", "edited", "score"]


@pytest.mark.slow
def test_only_wanted_row_groups_and_needed_columns_are_fetched(tmp_path):
    size = numbered(tmp_path / "a.parquet", rows=1000).stat().st_size
    with served(tmp_path) as (url, sent):
        shards = locate(f"{url}/a.parquet")
        assert len(scanned(shards, needed={"txt"})[0]) == 1000
        assert sum(sent) < size / 10
        sent.clear()
        assert len(scanned(shards, lambda position: position >= 950)[0]) == 50
        assert size / 10 < sum(sent) < size / 5
        check_contract(locate(f"{url}/{numbered(tmp_path / 'b.parquet').name}")[0])


@pytest.mark.slow
def test_a_folder_in_a_store(tmp_path, s3_server):
    for name in ("a", "b"):
        numbered(tmp_path / f"day={name}" / "part-0.snappy.parquet", rows=10)
    (tmp_path / "_SUCCESS").touch()
    local = content(scanned(tmp_path)[0])
    assert len(local) == 20
    assert content(scanned(locate(*uploaded(tmp_path, s3_server, "parquet")))[0]) == local


def test_detection(tmp_path):
    numbered(tmp_path / "spark.parquet" / "part-0.parquet", rows=3)
    assert len(members(tmp_path / "spark.parquet")) == 3
    numbered(tmp_path / "hive" / "000000_0", rows=4)
    (tmp_path / "hive" / "_SUCCESS").touch()
    assert len(members(f"{tmp_path}/hive/*")) == 4
    numbered(tmp_path / "img2dataset" / "00000.parquet")
    write_tar(tmp_path / "img2dataset" / "00000.tar", [("a.txt", b"a")])
    assert members(tmp_path / "img2dataset") == members(f"{tmp_path}/img2dataset/*") == [{"txt": b"a"}]
    with pytest.raises(NotFoundError, match=r"name one of its folders \(hive, img2dataset, spark.parquet\)"):
        locate(tmp_path)


def test_a_large_set_is_not_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(locating, "OPENED_SHARDS", 1)
    for name in "ab":
        numbered(tmp_path / f"{name}.parquet", rows=3)
    assert [shard.count for shard in locate(tmp_path)] == [None, None]
    assert [shard.count_samples() for shard in locate(tmp_path)] == [3, 3]


def test_a_bad_file_costs_only_itself(tmp_path):
    numbered(tmp_path / "a.parquet", rows=3)
    os.truncate(numbered(tmp_path / "b.parquet"), 5000)
    (tmp_path / "c.parquet").touch()
    samples, damage = scanned(tmp_path)
    assert (len(samples), [(d.reason, d.samples) for d in damage]) == (3, [("corrupt shard", 1)] * 2)
    cut = locate(tmp_path)[1]
    assert (cut.count_samples(), cut.take([0])[0].reason) == (1, "corrupt shard")


def test_a_bad_row_group_costs_only_its_rows_once_over_all_readers(tmp_path):
    path = numbered(tmp_path / "a.parquet", write_page_checksum=True)
    with path.open("r+b") as file:
        file.seek(300_000)
        file.write(b"rubbish")
    halves = [scanned(path, lambda at, half=half: at % 2 == half) for half in (0, 1)]
    assert sorted(int(s["txt"]) for samples, _ in halves for s in samples) == [*range(100), *range(200, 300)]
    assert [d.reason for _, damage in halves for d in damage] == ["corrupt row group"] * 100
    assert locate(path)[0].take([150])[0].reason == "corrupt row group"


def test_a_bad_row_costs_only_itself(tmp_path):
    text = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    samples, damage = scanned(write(tmp_path / "a.parquet", {"text": text}))
    assert ([s["txt"] for s in samples], [(d.reason, d.key) for d in damage]) == (
        [b"a", b"c"],
        [("unreadable row", "a-000001")],
    )


@pytest.mark.slow
def test_altered_bytes_never_raise(tmp_path):
    columns = {"images": [[{"bytes": b"x" * i, "path": "p"}] for i in range(20)], "label": range(20)}
    path, draw = write(tmp_path / "a.parquet", columns, row_group_size=8), random.Random(0)
    sound = path.read_bytes()
    for _ in range(300):
        data = bytearray(sound)
        data[draw.randrange(len(data))] = draw.randrange(256)
        path.write_bytes(data)
        (shard,) = locate(path)
        samples, damage = scanned([shard])
        assert len(samples) + sum(d.samples for d in damage) == shard.count_samples()


def test_without_pyarrow_files_can_be_listed_and_reading_is_refused_at_once(tmp_path, monkeypatch):
    write(tmp_path / "a.parquet", {"caption": ["a"]})
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    save_file_list(locating.find_shards(tmp_path / "*.parquet"), tmp_path / "list.json")
    assert "a.parquet" in (tmp_path / "list.json").read_text()
    with pytest.raises(UsageError, match=r"\[parquet\] extra"):
        locate(tmp_path / "list.json", refresh=False)
