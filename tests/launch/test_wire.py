"""Tensors in messages."""

import socket

import numpy as np
import pytest
import torch

from pipecompile.launch import wire
from pipecompile.launch.link import Link, poll


def through_a_link(message):
    links = dict(enumerate(map(Link, socket.socketpair())))
    links[0].send(message)
    while not (heard := poll(links, [1], 10)):
        pass
    for link in links.values():
        link.close()
    return heard[1]


@pytest.mark.parametrize("carry", [through_a_link, lambda message: message])
@pytest.mark.parametrize("rows", [0, 3, 700])
def test_values_arrive_as_copies_also_within_another_message(carry, rows):
    whole = torch.randn(rows, 300)
    tensors = [whole, whole.t(), whole[:, ::2], whole.bfloat16(), whole > 0, whole[1:]]
    array, before = np.ones(100_000), whole.clone()
    _, inner = wire.loads(carry(wire.dumps(("reply", wire.dumps((tensors, array))))))
    copies, other_array = wire.loads(inner)
    for tensor, copy in zip(tensors, copies, strict=True):
        torch.testing.assert_close(copy, tensor, rtol=0, atol=0)
        assert copy._base is None and copy.untyped_storage().nbytes() == copy.nbytes and copy.data_ptr() % 64 == 0
        copy.zero_()
    other_array[:] = 0
    assert torch.equal(whole, before) and array.all()


def test_a_large_tensor_is_copied_only_by_the_socket():
    tensor = torch.randn(700, 300)
    sent = wire.dumps(("reply", wire.dumps(tensor)))
    assert np.frombuffer(sent[1], np.uint8).ctypes.data == tensor.data_ptr()
    received = through_a_link(sent)
    assert wire.loads(wire.loads(received)[1]).data_ptr() == received[1].ctypes.data


def test_a_fingerprint_follows_a_large_tensors_values():
    state = {"moment": torch.zeros(700, 300)}
    before = wire.fingerprint(state)
    assert wire.fingerprint(state) == before
    state["moment"].data[-1, -1] = 1
    assert wire.fingerprint(state) != before
