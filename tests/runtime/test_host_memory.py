"""Host memory: a file on CPU ranks, and on CUDA pinned blocks behind a side stream, here a make-believe one."""

import errno
import os
import random
import tempfile
import weakref
from collections import deque
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pipecompile
from pipecompile.runtime import copy_streams, host_memory
from pipecompile.runtime.host_memory import HostMemory
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import TiedLM, text

CPU = torch.device("cpu")


def test_shared_memory_is_stored_once_and_shared_again():
    store, whole = HostMemory(CPU), torch.randn(64, 64)
    values = {"whole": whole, "transposed": whole.T, "part": whole[3:, 5], "wide": whole[:1].expand(9, 64)}
    values |= {"mask": whole > 0, "half": whole.bfloat16()[7:]}
    expected = {name: (value.clone(), value.stride()) for name, value in values.items()}
    buffer, storage = store.offload(values), weakref.ref(whole.untyped_storage())
    del values, whole
    store.release(buffer)
    assert storage() is None and len(buffer.sizes) == 3 and buffer.sizes[0] == 4 * 64 * 64
    store.reload(buffer)
    back = store.unpack(buffer)
    assert all(torch.equal(back[name], value) and back[name].stride() == at for name, (value, at) in expected.items())
    assert back["transposed"].data_ptr() == back["whole"].data_ptr()


def test_buffers_of_any_size_fill_the_gaps_that_others_left():
    store, large = HostMemory(CPU), torch.randn(200)
    small = [store.offload({"value": torch.full((100,), float(number))}) for number in range(3)]
    for buffer in small[::2]:
        store.reload(buffer)
    buffer = store.offload({"value": large})
    assert buffer.places == [range(400), range(800, 1200)]
    for waiting in (buffer, small[1]):
        store.reload(waiting)
    assert torch.equal(store.unpack(buffer)["value"], large)
    assert [store.unpack(waiting)["value"].mean() for waiting in small] == [0, 1, 2]


def test_a_full_disk_is_a_clear_error_and_leaves_no_file(monkeypatch, tmp_path):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pipe, reference = compile_with_reference(TiedLM(), 2, schedule="gpipe", microbatches=6, offload=True)
    with monkeypatch.context() as patch, pytest.raises(pipecompile.RankError, match=r"No space left.*set TMPDIR"):
        patch.setattr(os, "pwritev", full)
        pipe.step(**text())
    assert_step_matches(pipe, reference, **text())
    assert not list(tmp_path.iterdir())


class Stream:
    """Work waits in a queue until something needs it, or until the generator lets it run."""

    def __init__(self):
        self.queue, self.added, self.done = deque(), 0, 0

    def add(self, work):
        self.queue.append(work)
        self.added += 1

    def run_to(self, count):
        while self.done < min(count, self.added):
            self.queue.popleft()()
            self.done += 1

    def record_event(self):
        return partial(self.run_to, self.added)

    def wait_event(self, event):
        self.add(event)


class DelayedCuda(TorchDispatchMode):
    """As on a GPU, a copy is only queued, and memory that the host lets go is at once the compute stream's to reuse."""

    def __init__(self):
        super().__init__()
        self.compute = self.current = Stream()
        self.side = Stream()

    def Stream(self, device):
        return self.side

    def current_stream(self, device):
        return self.current

    @contextmanager
    def stream(self, stream):
        self.current = stream
        with self:
            yield
        self.current = self.compute

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is torch.ops.aten.copy_.default
        target, source = (each.numpy() for each in args[:2])
        self.current.add(partial(target.__setitem__, slice(None), source))
        return args[0]


def round_trips(cuda, generator):
    """Whether buffers that go out and come back in a random order, while either stream lags, all keep their values."""
    store, results = HostMemory(CPU), []

    def life(number):
        value = torch.zeros(generator.choice([50, 300]))
        cuda.compute.add(partial(value.fill_, number))
        buffer = store.offload({"value": value})
        yield
        store.release(buffer)
        cuda.compute.add(partial(value.fill_, -1))  # its memory is reused
        yield
        last_user = len(cuda.compute.queue) + cuda.compute.done
        cuda.compute.add(lambda: reloaded_memory.fill_(255))  # the memory that is allocated next is still being written
        store.reload(buffer)
        reloaded_memory = buffer.parts[0]
        assert cuda.compute.done <= last_user
        yield
        back = store.unpack(buffer)["value"]
        cuda.compute.add(lambda: results.append(bool((back == number).all())))

    lives = [life(number) for number in range(1, 13)]
    while lives:
        if next(one := generator.choice(lives[:4]), "ended"):
            lives.remove(one)
        stream = generator.choice([cuda.compute, cuda.side])
        stream.run_to(stream.done + generator.choice([0, 0, 5]))
    cuda.compute.run_to(cuda.compute.added)
    return results == [True] * 12


@pytest.mark.parametrize("dropped", [None, "compute", "side"])
def test_events_order_the_streams_and_each_wait_is_needed(monkeypatch, dropped):
    monkeypatch.setattr(copy_streams, "BLOCK_BYTES", 512)
    outcomes = []
    for seed in range(20):
        cuda = DelayedCuda()
        monkeypatch.setattr(host_memory, "open_copy_stream", partial(copy_streams.PinnedCopyStream, cuda=cuda))
        if dropped:
            getattr(cuda, dropped).wait_event = lambda event: None
        outcomes.append(round_trips(cuda, random.Random(seed)))
    assert all(outcomes) == (dropped is None)
