"""A model whose step presses Ctrl-C, at a moment that a test chooses."""

import os
import signal
import time
from contextlib import contextmanager

import pytest
import torch

from pipecompile.launch.interrupts import uninterrupted
from tests.support.eager import assert_same_tensors, assert_step_matches, compile_with_reference
from tests.support.models import around, rows

MICROBATCHES = 6


@contextmanager
def handling_sigint(handler=signal.default_int_handler):
    """A job in the background ignores it."""
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@torch.library.custom_op("tests::press", mutates_args=(), tags=[torch.Tag.pointwise])
def press(x: torch.Tensor, folder: str) -> torch.Tensor:
    """Interrupts the processes in the file "targets", if there is one. It is slow then, and counts its calls."""
    if os.path.exists(targets := f"{folder}/targets"):
        with open(targets) as pids, open(f"{folder}/calls", "a") as calls:
            for pid in pids.read().split() if calls.tell() == 0 else ():
                os.kill(int(pid), signal.SIGINT)
            calls.write("x")
        time.sleep(0.4)
    return x.clone()


press.register_fake(lambda x, folder: torch.empty_like(x))
press.register_autograd(lambda ctx, gradient: (gradient, None))


def compile_pressing(folder):
    path = str(folder)
    model = around(lambda net, h: press(h, path))
    return compile_with_reference(model, 2, microbatches=MICROBATCHES, device="cpu")


def assert_abandons_a_step(pipe, reference, folder, pids, is_first=True, barrier=lambda: None):
    """The first of the processes that run this looks after the files."""
    assert_step_matches(pipe, reference, rows(MICROBATCHES))
    pipe.zero_grad()
    reference.zero_grad()
    barrier()
    if is_first:
        (folder / "targets").write_text(" ".join(map(str, pids)))
    barrier()
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        pipe.step(rows(MICROBATCHES))
    assert_same_tensors(pipe.state_dict(), reference.state_dict())
    if is_first:
        assert len((folder / "calls").read_text()) < MICROBATCHES - 1
        for name in ("targets", "calls"):
            (folder / name).unlink()
    barrier()
    assert_step_matches(pipe, reference, rows(MICROBATCHES))
