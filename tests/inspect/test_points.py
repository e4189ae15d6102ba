import numpy as np
import pytest
from PIL import Image

import wdspipe
from tests.models.kit import batch_of, task_of, write_shards
from tests.models.test_commands import run
from tests.support import picture
from wdspipe import Region, Sample
from wdspipe.inspect.preview.cards import colour_of
from wdspipe.inspect.preview.model_view import first_rows

NOSE = Sample({"jpg": picture((300, 200), "black")}).replace(
    caption="dog", regions=[Region("nose", points=[0.25, 0.5])]
)


def test_a_stored_point_is_a_dot_with_its_phrase(tmp_path):
    shards = write_shards(tmp_path / "shards", [NOSE])
    for name in "a.html", "a.png":
        run("preview", shards, "-o", tmp_path / name)
    assert 'point" style="left:25.00%;top:50.00%" title="nose"' in (tmp_path / "a.html").read_text()

    sheet = np.asarray(Image.open(tmp_path / "a.png").convert("RGB"))
    is_black = (sheet == 0).all(axis=2)
    rows, columns = np.flatnonzero(is_black.sum(axis=1) > 99), np.flatnonzero(is_black.sum(axis=0) > 99)
    x, y = round(columns[0] + np.ptp(columns) / 4), round(rows[0] + np.ptp(rows) / 2)
    assert {"#{:02x}{:02x}{:02x}".format(*sheet[y, x + dx]) for dx in (-2, 0, 2)} == {colour_of(0).lower()}


@pytest.mark.slow
def test_a_batchs_points_are_read_from_its_tokens():
    (section,) = first_rows([batch_of(task_of("qwen3", augment=wdspipe.Augment(flip=1)), [NOSE])])
    assert [box.corners for box in section.cards[0].boxes] == [(0.75, 0.5, 0.75, 0.5)]
