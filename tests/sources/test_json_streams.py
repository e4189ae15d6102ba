import json
import random

import pytest

from wdspipe.sources.parsing import json_files


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_gives_its_items_wherever_their_likes_are_nested_or_quoted(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(json_files, "_HEAD_CHARACTERS", 300)
    monkeypatch.setattr(json_files, "_CHARACTERS_AT_ONCE", 200)
    values = [7, '}, {"id": 1}]', [{"id": 1}, {"id": 2}], {"id": {"id": 3}}, [], None]
    rng = random.Random(0)
    for _ in range(50):
        lists = {name: [{"id": n, "x": rng.choice(values)} for n in range(rng.randrange(30))] for name in "abc"}
        (path := tmp_path / "rows.json").write_text(json.dumps(lists, indent=indent))
        expected = [(name, row["id"] + 1, row) for name, rows in lists.items() for row in rows]
        assert list(json_files.json_sections(path)) == expected
