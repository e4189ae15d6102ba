import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdspipe.errors import UsageError
from wdspipe.samples.box_styles import STYLES, as_box_style, box_style

SIZE = (644, 420)
DOG = [[0.221, 0.423, 0.569, 0.886]]
WRITTEN = {
    "gemma4": '[\n\t{"box_2d": [423, 221, 886, 569], "label": "a dog"}\n]',
    "glm-4v": "a dog <|begin_of_box|>[[221,423,569,886]]<|end_of_box|>",
    "qwen2-vl": "<|object_ref_start|>a dog<|object_ref_end|><|box_start|>(221,423),(569,886)<|box_end|>",
    "qwen2.5-vl": '[\n\t{"bbox_2d": [142, 178, 366, 372], "label": "a dog"}\n]',
    "qwen3-vl": '[\n\t{"bbox_2d": [221, 423, 569, 886], "label": "a dog"}\n]',
    "internvl": "<ref>a dog</ref><box>[[221, 423, 569, 886]]</box>",
    "paligemma": "<loc0433><loc0226><loc0906><loc0582> a dog",
    "kosmos-2": "<phrase> a dog</phrase><object><patch_index_0423><patch_index_0914></object>",
    "florence-2": "a dog<loc_221><loc_423><loc_569><loc_886>",
    "llava": "a dog [0.22, 0.42, 0.57, 0.89]",
}
ERROR = {"kosmos-2": 1 / 32, "llava": 0.005, "qwen2.5-vl": 1 / 420}

sides = st.lists(st.floats(0, 1, width=32), min_size=2, max_size=2).map(sorted)
boxes = st.lists(st.tuples(sides, sides).map(lambda s: [s[0][0], s[1][0], s[0][1], s[1][1]]), min_size=1, max_size=3)
phrases = st.sampled_from(["a dog", "2 cats", 'the "big" one', "café {x}", "犬", "a\\b"])


@pytest.mark.parametrize("name", STYLES)
def test_each_style_writes_its_models_notation(name):
    assert box_style(name).write("a dog", np.float32(DOG), SIZE) == WRITTEN[name]
    assert pickle.loads(pickle.dumps(box_style(name))).write("a dog", DOG[0], SIZE) == WRITTEN[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", STYLES)
@given(st.dictionaries(phrases, boxes, min_size=1, max_size=3))
def test_what_is_written_is_read_back(name, named):
    style = box_style(name)
    parsed = style.parse(style.write_list(named.items(), SIZE), SIZE)
    assert [phrase for phrase, _ in parsed] == list(named)
    for phrase, found in parsed:
        np.testing.assert_allclose(found, named[phrase], atol=ERROR.get(name, 0.001) + 1e-5)


@pytest.mark.parametrize("name", STYLES)
def test_boxes_can_stand_alone_or_in_a_sentence(name):
    style = box_style(name)
    assert [phrase for phrase, _ in style.parse(style.write("", DOG, SIZE), SIZE)] == [""]
    inline = style.write_inline("a dog", DOG * 2, SIZE)
    [found] = style.find(f"Look\n{inline}; it runs.", SIZE)
    assert (found.start, found.end, found.phrase, len(found.marks)) == (5, 5 + len(inline), "a dog", 2)


@pytest.mark.parametrize("name", STYLES)
def test_text_that_was_cut_off_gives_only_whole_boxes(name):
    style = box_style(name)
    text = style.write_list([("a dog", DOG), ("a cat", DOG)], SIZE)
    [(_, whole)] = style.parse(WRITTEN[name], SIZE)
    counts = []
    for end in range(len(text) + 1):
        found = [box for _, group in style.parse(text[:end], SIZE) for box in group]
        assert all((box == whole[0]).all() for box in found)
        counts.append(len(found))
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2}


def test_json_is_read_however_it_is_laid_out():
    text = """```json
    [{"label": "a", "bbox_2d": [0, 0, 500.0, 1000]}, {"bbox_2d": [1, 2]}, {"bbox_2d": null}, {"bbox_2d": [NaN,1,2,3]},
     {"bbox_2d": [100, 100,
        200, 200], "label": "b", "colour": "red"}]```"""
    parsed = box_style("qwen3-vl").parse(text)
    assert [phrase for phrase, _ in parsed] == ["a", "b"]
    np.testing.assert_allclose([group[0] for _, group in parsed], [[0, 0, 0.5, 1], [0.1, 0.1, 0.2, 0.2]])


@pytest.mark.parametrize("wrong", [[[10, 20, 110, 220]], [[0.5, 0.5, 0.1, 0.1]], [], [[0.1, 0.2]], [[np.nan] * 4]])
def test_boxes_that_are_no_corner_fractions_are_refused(wrong):
    with pytest.raises(UsageError, match="x1"):
        box_style("internvl").write("a dog", wrong, SIZE)


def test_a_wrong_style_is_refused():
    with pytest.raises(UsageError, match="one of 'qwen2-vl'"):
        box_style("qwen")
    with pytest.raises(UsageError, match="write and parse"):
        as_box_style(print)
    with pytest.raises(UsageError, match="writes pixels"):
        box_style("qwen2.5-vl").parse(WRITTEN["qwen2.5-vl"])


@pytest.mark.parametrize("name", ["llava", "glm-4v"])
def test_a_bare_phrase_is_written_without_the_space_before_it(name):
    assert box_style(name).write(" a dog", DOG, SIZE) == WRITTEN[name]
