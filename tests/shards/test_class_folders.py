import os

import pytest

import wdspipe
from tests.shards.in_place import check_contract, content, scanned, uploaded
from wdspipe.errors import NotFoundError
from wdspipe.shards.finding.locate import locate

FILES = ["dog/b.JPG", "dog/a 2.0.png", "dog/a 2.jpg", "cat/young/é.jpg", "cat/z.webp"]
CLUTTER = ["dog/._b.JPG", "dog/Thumbs.db", ".cache/x.jpg", "__MACOSX/dog/b.jpg", "README.md"]


def lay_out(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(name))
    return folder


def test_labels_number_the_sorted_folders(tmp_path):
    shards = locate(lay_out(tmp_path, FILES + CLUTTER))
    assert [(s.classes, s.count, s.indexed) for s in shards] == [(["cat", "dog"], 2, True), (["cat", "dog"], 3, True)]
    assert content(scanned(shards)[0]) == [
        {"__key__": "cat/young/é", "jpg": "cat/young/é.jpg".encode(), "cls": b"0"},
        {"__key__": "cat/z", "webp": b"cat/z.webp", "cls": b"0"},
        {"__key__": "dog/a 2%2E0", "png": b"dog/a 2.0.png", "cls": b"1"},
        {"__key__": "dog/a 2", "jpg": b"dog/a 2.jpg", "cls": b"1"},
        {"__key__": "dog/b", "jpg": b"dog/b.JPG", "cls": b"1"},
    ]
    assert [shards[1].position_of(key) for key in ("dog/a 2%2E0", "dog/a 2", "dog/a", "cat/z")] == [0, 1, None, None]
    check_contract(shards[1])


@pytest.mark.slow
def test_a_store_gives_the_same(tmp_path, s3_server):
    remote = locate(*uploaded(lay_out(tmp_path, FILES + CLUTTER), s3_server, "classes"))
    assert content(scanned(remote)[0]) == content(scanned(tmp_path)[0])
    assert content(remote[1].take([0, 2])) == content(locate(tmp_path)[1].take([0, 2]))


def test_odd_names_links_and_empty_folders(tmp_path, caplog):
    lay_out(tmp_path, ["set/a/\udce9.jpg", "elsewhere/x.jpg", "set/empty/notes.txt"])
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/a/loop").symlink_to(tmp_path / "set/a")
    assert [sample["__key__"] for sample in scanned(tmp_path / "set")[0]] == ["a/%E9", "b/x"]
    assert "get no label: empty" in caplog.text


def test_a_missing_file_costs_only_itself_when_skipping_is_asked_for(tmp_path):
    shards = locate(lay_out(tmp_path, FILES), wdspipe.Storage(skip_missing=True))
    (tmp_path / "dog/a 2.jpg").unlink()
    samples, damage = scanned(shards)
    assert (len(samples), [(d.reason, d.key) for d in damage]) == (4, [("missing file", "dog/a 2")])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat/a.jpg", "val/cat/a.jpg"], r"name one of its folders \(train, val\)"),
        (["train2017/a.jpg", "val2017/a.jpg"], "wdspipe convert"),
        (["images/a.jpg", "captions.csv"], "wdspipe convert"),
        (["a.jpg", "x/a.jpg", "y/a.jpg"], "wdspipe convert"),
    ],
)
def test_other_layouts_do_not_pass_for_classes(names, message, tmp_path):
    with pytest.raises(NotFoundError, match=message):
        locate(lay_out(tmp_path, names))
