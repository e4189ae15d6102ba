import os
from itertools import islice

import numpy as np
import pytest
import torch

import wdspipe
from tests.support import picture
from wdspipe.loading import transport
from wdspipe.loading.transport import Channel, pack
from wdspipe.media import memory

MB = 1 << 20
needs_slots = pytest.mark.skipif(not transport.HAS_SLOTS, reason="everything goes through the queue")


class Line:
    """Both ends of a channel."""

    def __init__(self):
        self.channel = Channel()
        self.lender = self.channel.lender()

    def pack(self, value, size=MB):
        def make():
            array = memory.empty([size], np.uint8)
            array[:] = value
            return torch.from_numpy(array)

        return pack(make, self.lender)

    def send(self, value, size=MB):
        return self.channel.unpack(self.pack(value, size))

    @property
    def megabytes(self):
        return os.fstat(self.lender._file._file).st_blocks * 512 // MB


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    with wdspipe.Writer(folder) as writer:
        for number in range(24):
            writer.write({"png": picture((60 + number, 80), format="PNG"), "cls": number})
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.complex64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 4), (3, 4), (300, 400), (30, 40, 50)])
def test_a_tensor_arrives_as_it_was_and_may_be_changed(shape, dtype):
    whole, line = torch.randint(2, shape).to(dtype), Line()
    for sent in whole, whole.movedim(0, -1):
        arrived = line.channel.unpack(pack(lambda sent=sent: sent, line.lender))
        torch.testing.assert_close(arrived, sent, rtol=0, atol=0, check_stride=sent.numel() > 0)
        assert not arrived.zero_().any()


@needs_slots
def test_the_trainer_gets_the_very_memory_that_was_filled_and_only_once():
    line, made = Line(), []

    def make():
        made[:] = made or [torch.from_numpy(memory.empty((100, 100, 3), np.float32)).fill_(1).permute(2, 0, 1)]
        return made[0]

    first, second = (line.channel.unpack(pack(make, line.lender)) for _ in range(2))
    assert first.data_ptr() == made[0].data_ptr() != second.data_ptr() and torch.equal(first, second)


@needs_slots
@pytest.mark.parametrize("keep", [lambda sent: sent[5:], lambda sent: sent.numpy()[5:], torch.from_dlpack])
def test_memory_is_used_again_only_when_nothing_sees_it(keep):
    line = Line()
    kept = keep(line.send(7))
    assert all(line.send(value).max() == value for value in range(20))
    assert kept.min() == kept.max() == 7 and line.megabytes == 2


@needs_slots
def test_memory_goes_back_to_the_system(monkeypatch):
    monkeypatch.setattr(transport, "_IDLE_TAKES", 8)
    line = Line()
    many = [line.send(value) for value in range(12)]
    kept, many = many[5], None
    assert line.megabytes == 12 and all(line.send(1).all() for _ in range(20)) and line.megabytes == 2
    line.channel = None
    assert line.megabytes == 1 and kept.min() == kept.max() == 5
    del kept
    assert line.megabytes == 0


@needs_slots
def test_batches_of_varying_size_share_their_memory_but_not_with_small_arrays():
    line = Line()
    for value, megabytes in enumerate([3, 6, 4, 12, 7, 16, 9]):
        sent = line.send(value, megabytes * MB)
        assert len(sent) == megabytes * MB and sent.min() == sent.max() == value
        del sent
    small = line.send(1, MB)
    assert line.megabytes == 17 and small.all()


@needs_slots
def test_parcels_that_were_dropped_unread_are_taken_back():
    line = Line()
    kept = line.send(9)
    for _ in range(5):
        line.pack(1), line.pack(2), line.lender.recall()
    assert line.megabytes == 3 and kept.min() == 9


@needs_slots
def test_more_batches_than_slots_can_be_kept_and_they_hold_no_descriptors(monkeypatch):
    monkeypatch.setattr(transport, "_SLOTS", 50)
    line = Line()
    before = len(os.listdir("/proc/self/fd"))
    kept = [line.send(value, 20_000) for value in range(100)]
    assert [each.unique().item() for each in kept] == list(range(100))
    assert len(os.listdir("/proc/self/fd")) <= before


@needs_slots
def test_a_forked_process_keeps_the_batch_that_its_parent_drops():
    line, (wait, go) = Line(), os.pipe()
    given, other = line.send(7), line.send(8)
    if not (child := os.fork()):
        del other
        os.read(wait, 1)
        os._exit(int((given.numpy() != 7).any()))
    del given
    assert all(line.send(1).all() for _ in range(3))
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0
    os.close(wait), os.close(go)
    assert len([line.send(2) for _ in range(3)]) == 3 and other.min() == 8
    assert len([line.send(2) for _ in range(3)]) == 3 and line.megabytes == 4


class Where(wdspipe.Classes):
    def to_floats(self, batch):
        if batch.images.dtype == torch.uint8:
            batch.labels[:] = os.getpid()
        return super().to_floats(batch)


class OwnFinish(wdspipe.Classes):
    def finish(self, batch):
        batch.images = torch.from_numpy(~batch.images.numpy())
        return super().finish(batch)


def test_workers_make_the_floats_unless_a_finish_of_the_users_own_awaits_bytes(photos):
    def first(task, workers):
        return next(iter(wdspipe.Loader(photos, task(64), batch_size=4, num_workers=workers)))

    plain, here, there = first(wdspipe.Classes, 0), first(Where, 0), first(Where, 1)
    assert torch.equal(plain.images, there.images) and here.labels[0] == os.getpid() != there.labels[0]
    torch.testing.assert_close(first(OwnFinish, 1).images, -plain.images)


@pytest.mark.slow
def test_kept_batches_outlast_restarts_of_persistent_workers_and_their_end(photos):
    loader = wdspipe.Loader(
        photos, wdspipe.Classes(64), batch_size=2, num_workers=2, persistent_workers=True, prefetch_factor=2
    )
    kept = []
    for epoch in range(5):
        loader.set_epoch(epoch)
        kept += [(batch.images, batch.images.clone()) for batch in islice(loader, 0, 7, 3)]
    loader.close()
    assert len(kept) == 15 and all(torch.equal(*pair) for pair in kept)
