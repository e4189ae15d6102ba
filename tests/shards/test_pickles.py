import io
import os
import pickle
import pickletools
from collections import OrderedDict
from functools import partial, reduce

import numpy as np
import pytest
import torch

from wdspipe.errors import BadSample
from wdspipe.shards.pickles.dump import _pickled, dump_pickle
from wdspipe.shards.pickles.load import load_pickle
from wdspipe.shards.pickles.matrices import match_array, match_tensor

ARRAYS = [
    np.arange(12, dtype="f4").reshape(3, 4),
    np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    np.arange(8, dtype=">i2")[::2],
    np.zeros((0, 4), "f4"),
    np.ones((300, 256), "f4"),
    np.array(["ab", "é"]),
    np.array(True),
]
TENSORS = [
    torch.arange(12.0).reshape(3, 4),
    torch.arange(12.0).reshape(3, 4).T[1:],
    torch.arange(12.0).reshape(3, 4)[1:],
    torch.rand(300, 256),
    torch.zeros(0, 256),
    torch.arange(3).expand(2, 3),
    torch.tensor(2.5, dtype=torch.float16),
    torch.tensor([[1.5, -2]], dtype=torch.bfloat16),
    torch.tensor([[1.5, -2]], dtype=torch.float64),
    torch.nn.Parameter(torch.ones(2)),
]


@pytest.mark.parametrize("dump", [dump_pickle, *(lambda x, p=p: pickle.dumps(x, p) for p in range(6))])
def test_arrays_load_in_every_protocol(dump):
    for array in ARRAYS:
        loaded = load_pickle(dump(array))
        assert loaded.dtype.newbyteorder("=") == array.dtype.newbyteorder("=")
        assert np.array_equal(loaded, array) and loaded.flags.writeable


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_tensors_load_as_arrays_or_as_themselves(protocol):
    for tensor in TENSORS:
        data = pickle.dumps(tensor, protocol)
        assert np.array_equal(load_pickle(data), tensor.detach().double().numpy())
        loaded = load_pickle(data, tensors=True)
        assert loaded.dtype == tensor.dtype and torch.equal(loaded, tensor)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_loads(protocol):
    shared = [1, 2]
    value = {"a": (shared, shared, None, 1e9, 2**70), "b": {1, 2}, "c": OrderedDict(x=b"\xff"), "d": np.float32(2)}
    assert load_pickle(pickle.dumps(value, protocol)) == value


def test_our_pickles_name_only_what_every_numpy_has():
    data = dump_pickle({"array": ARRAYS[0], "tensor": TENSORS[0], "scalar": np.int64(3)})
    texts = {argument for opcode, argument, _ in pickletools.genops(data) if "UNICODE" in opcode.name}
    assert texts == {"array", "tensor", "scalar", "numpy", "ndarray", "<f4", "builtins", "bytearray", "int"}
    assert np.array_equal(pickle.loads(data)["tensor"], ARRAYS[0])


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "<i4", "i1"])
def test_a_small_array_has_the_bytes_that_the_pickler_gives(dtype):
    for shape in (), (1,), (0, 4), (3, 4), (16, 4), (17, 4), (256, 4), (300, 4):
        array = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
        for one in array, array.T:
            assert dump_pickle(one) == _pickled(one)


def test_the_usual_members_take_the_short_way():
    for rows, columns in [(0, 4), (3, 4), (7, 256)]:
        tensor = torch.rand(rows, columns)
        assert np.array_equal(match_tensor(pickle.dumps(tensor)), tensor)
        assert np.array_equal(match_array(dump_pickle(tensor)), tensor)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_code_does_not_run_even_from_inside_a_torch_storage(tmp_path):
    direct = pickle.dumps(Calls(os.mkdir, str(tmp_path / "ran")))
    for data in (direct, pickle.dumps(Calls(torch.storage._load_from_bytes, direct))):
        with pytest.raises(BadSample, match=r"unsafe pickle: it names \w+\.mkdir"):
            load_pickle(data)
    assert not (tmp_path / "ran").exists()
    load_pickle(direct, trusted=True)
    assert (tmp_path / "ran").exists()


def circular():
    value = []
    value.append(value)
    return value


REFUSED = {
    "object array": pickle.dumps(np.array([{}], object)),
    "object array from bytes": pickle.dumps(Calls(np.ndarray, (1,), "O", bytearray(8))),
    "record array": pickle.dumps(np.zeros(1, [("a", "O")])),
    "array without data": pickle.dumps(Calls(np.ndarray, (2**40,), "f4")),
    "huge bytearray": pickle.dumps(Calls(bytearray, 2**40)),
    "huge length": b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b".",
    "huge view": pickle.dumps(torch.ones(1).expand(2**20, 2**20)),
    "instance": pickle.dumps(ValueError("x")),
    "bare class": pickle.dumps([np.ndarray]),
    "deep tuples": b"\x80\x04})" + b"\x85" * 200_000 + b"Ns.",
    "doubling tuples": b"\x80\x04})" + b"2\x86" * 90 + b"Ns.",
    "doubling lists": pickle.dumps(reduce(lambda inner, _: [inner] * 10, range(15), [0.5])),
    "deep lists": b"\x80\x04" + b"]" * 5000 + b"a" * 4999 + b".",
    "circle": pickle.dumps(circular()),
    "cut": pickle.dumps(ARRAYS[0])[:-20],
    "empty": b"",
}


@pytest.mark.parametrize("name", REFUSED)
def test_anything_else_is_refused(name):
    with pytest.raises(BadSample):
        load_pickle(REFUSED[name])


def test_a_huge_memo_index_allocates_nothing():
    assert load_pickle(b"\x80\x04]r\xff\xff\xff\x7f.") == []


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


SAVES = pytest.mark.parametrize("dump", [saved, partial(saved, _use_new_zipfile_serialization=False), pickle.dumps])


@SAVES
def test_what_torch_saves_loads_in_every_type(dump):
    wide = [torch.tensor([[1, 65535], [2, 3]]).to(dtype).T for dtype in (torch.uint16, torch.uint32, torch.uint64)]
    value = {"tensors": TENSORS + wide, "again": TENSORS[0][1:], "name": "x"}
    for options in ({}, {"tensors": True}):
        loaded = load_pickle(dump(value), **options)
        assert loaded["name"] == "x" and loaded["again"].tolist() == value["again"].tolist()
        for ours, tensor in zip(loaded["tensors"], value["tensors"], strict=True):
            assert ours.tolist() == tensor.tolist() and (not options or ours.dtype == tensor.dtype)
    assert load_pickle(dump(wide[0])).dtype == np.uint16
    assert torch.equal(load_pickle(dump(TENSORS[0]), trusted=True), TENSORS[0])


@SAVES
def test_what_torch_saves_runs_nothing_and_is_refused_when_cut(dump, tmp_path):
    with pytest.raises(BadSample, match="unsafe pickle"):
        load_pickle(dump([torch.ones(2), Calls(os.mkdir, str(tmp_path / "ran"))]))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(BadSample, match="unreadable pickle"):
        load_pickle(dump(torch.ones(50))[:-30])


@pytest.mark.parametrize("protocol", range(6))
def test_empty_text_of_numpy_loads(protocol):
    value = [np.str_(""), np.bytes_(b""), np.array(["", ""]), np.array([], str), np.str_("a")]
    assert [item.tolist() for item in load_pickle(pickle.dumps(value, protocol))] == ["", b"", ["", ""], [], "a"]
    assert load_pickle(dump_pickle(value))[0] == ""
