import pickle

import numpy as np
import pytest
from PIL import ImageColor

import wdspipe
from tests.inspect.made import HOSTILE, blocks, grounded, trap, write
from tests.support import picture
from wdspipe.errors import UsageError
from wdspipe.inspect.preview import sheet
from wdspipe.inspect.preview.cards import COLOURS, Preview, Section
from wdspipe.inspect.preview.sheet import contact_sheet
from wdspipe.inspect.preview.stored_view import stored_cards


def sheet_of(samples, **options):
    return np.asarray(contact_sheet(Preview("title", "note", [Section(stored_cards(samples))]), **options)).astype(int)


def extent(pixels, colour, tolerance=0):
    rows, columns = np.nonzero(np.abs(pixels - colour).max(axis=2) <= tolerance)
    return np.array([columns.min(), rows.min(), columns.max(), rows.max()])


def test_each_box_encloses_its_thing_and_its_phrase_has_its_colour(tmp_path):
    pixels = sheet_of(wdspipe.read(write(tmp_path, [grounded()])))
    for colour, fill in zip(map(ImageColor.getrgb, COLOURS), [(255, 0, 0), (0, 0, 255)], strict=False):
        thing = extent(pixels, fill, tolerance=20)
        below = thing[3] + 8
        assert extent(pixels[:below], colour) == pytest.approx(thing, abs=5)
        underline = extent(pixels[below:], colour)
        assert underline[3] - underline[1] < 4 < 50 < underline[2] - underline[0]


def test_a_detectors_logits_become_phrases():
    logits = np.zeros((1, 256), np.float32)
    logits[0, 2:4] = 0.9
    arrays = {"logits.pyd": pickle.dumps(logits), "boxes.pyd": pickle.dumps(np.float32([[0.5, 0.5, 0.5, 0.5]]))}
    (card,) = stored_cards([{"__key__": "a", "jpg": blocks(), "txt": b"a red block here", **arrays}])
    assert [piece.text for piece in card.pieces if piece.phrase == 0] == ["red block"]
    assert [box.corners for box in card.boxes] == [(0.25, 0.25, 0.75, 0.75)]


def test_a_faulty_sample_shows_what_it_can_and_says_what_it_cannot(tmp_path):
    first, second = stored_cards(
        [
            {"__key__": "a", "jpg": b"?", "txt": b"words"},
            {"__key__": "b", "jpg": blocks(), "boxes.pyd": trap(tmp_path / "ran")},
        ]
    )
    assert (first.image, first.pieces[0].text, second.image.size) == (None, "words", (320, 240))
    assert [problem.split(":")[0] for problem in first.problems + second.problems] == [
        "unreadable image",
        "unsafe pickle",
    ]


@pytest.mark.parametrize("system_fonts", [True, False])
def test_awkward_samples_fit_a_sheet(monkeypatch, system_fonts):
    if not system_fonts:
        monkeypatch.setattr(sheet, "_SYSTEM_FONTS", ())
    sheet.load_font.cache_clear()
    samples = [{"__key__": "k" * 300, "png": picture(size, format="PNG")} for size in [(1, 1), (3000, 2), (2, 3000)]]
    samples += [{"__key__": "\udce9", "txt": text.encode()} for text in ["", " " * 900, "字" * 9000, HOSTILE + "\0"]]
    height, width, _ = sheet_of(samples, width=800).shape
    sheet.load_font.cache_clear()
    assert width == 800
    assert height < 3000


def test_a_font_that_cannot_be_read_is_named():
    with pytest.raises(UsageError, match=r"absent\.ttf"):
        sheet_of([{"__key__": "a", "txt": b"a"}], font="absent.ttf")


@pytest.mark.parametrize(
    ("members", "is_cut"),
    [({"txt": b"word " * 30}, False), ({"txt": b"word " * 300}, True), ({f"f{n}": b"1" for n in range(9)}, True)],
)
def test_a_sheet_says_where_it_has_cut(members, is_cut):
    pixels = sheet_of([{"__key__": "a", **members}])
    assert (pixels[..., 0] - pixels[..., 1] > 60).any() == is_cut  # The notice is all that is red.
