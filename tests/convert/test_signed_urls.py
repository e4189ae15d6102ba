import json

import pytest

import wdspipe
from tests.convert.helpers import noise, put, tree
from tests.support import write_tar
from wdspipe.convert import convert


def test_the_signature_of_a_url_reaches_no_shard_record_or_report(tmp_path):
    put(tmp_path / "images" / "a.jpg", noise(0))
    box = {"value": {"x": 10, "y": 10, "width": 50, "height": 50, "rectanglelabels": ["dog"]}}
    urls = [f"https://me:hunter2@bucket.invalid/{name}.jpg?sv=1&sig=hunter2&sp=r" for name in "ab"]
    tasks = [
        {"data": {"image": url, "page": "https://a.invalid/?id=7"}, "annotations": [{"result": [box]}]} for url in urls
    ]
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    report = convert(tmp_path / "export.json", tmp_path / "out", images=[tmp_path / "images"], workers=0)
    stored = b"".join(tree(tmp_path / "out").values())
    assert (report.samples, report.rejected.total()) == (1, 1) and "bucket.invalid/b.jpg" in report.examples[0]
    assert b"hunter2" not in stored and "hunter2" not in str(report.to_json()) and b"a.invalid/?id=7" in stored


def test_a_column_of_any_table_loses_its_signature_and_prose_stays(tmp_path):
    put(tmp_path / "a.jpg", noise(0))
    advice = "Call https://api.invalid/x?token=YOURS for it."
    row = {"image": "a.jpg", "caption": "a dog", "advice": advice, "urls": ["https://b.invalid/a.jpg?sig=hunter2"]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    report = convert(tmp_path / "rows.jsonl", tmp_path / "out", workers=0)
    stored = b"".join(tree(tmp_path / "out").values())
    assert b"hunter2" not in stored and b'"https://b.invalid/a.jpg"' in stored and advice.encode() in stored
    assert "hunter2" not in str(report.to_json()) and any("signatures" in note for note in report.notes)


SIGNED = "https://b.invalid/a.jpg?X-Amz-Signature=hunter2hunter2hunter2"


def test_copied_members_and_prose_beside_the_words_lose_their_signatures(tmp_path):
    fields = json.dumps({"url": SIGNED, "html": f'<img src="{SIGNED}">, or {SIGNED}.'}).replace("/", "\\/")
    plain = b'{"url":"https://b.invalid/?id=7"}'
    members = [("a.jpg", noise(0)), ("a.json", fields.encode()), ("a.url.txt", SIGNED.encode())]
    members += [("b.jpg", noise(1)), ("b.json", plain), ("b.url.txt", b"none")]
    convert(write_tar(tmp_path / "0.tar", members), tmp_path / "out", workers=0)
    first, second = wdspipe.read(tmp_path / "out")
    assert b"hunter2" not in b"".join(tree(tmp_path / "out").values()) and second["json"] == plain
    assert first.fields["html"] == '<img src="https://b.invalid/a.jpg">, or https://b.invalid/a.jpg.'


@pytest.mark.parametrize("words", [SIGNED, f"Open {SIGNED} now."])
@pytest.mark.parametrize("field", ["caption", "answer"])
def test_words_stay_as_they_are_and_the_report_does_not_show_their_signature(tmp_path, words, field):
    put(tmp_path / "a.jpg", noise(0))
    row = {"image": "a.jpg", field: words} | ({"question": "Where?"} if field == "answer" else {})
    report = convert(put(tmp_path / "rows.jsonl", [row]), tmp_path / "out", workers=0)
    (sample,) = wdspipe.read(tmp_path / "out")
    assert sample.text.endswith(words) and "hunter2" not in str(report.to_json())
    assert any("words hold a signed URL" in note for note in report.notes)
