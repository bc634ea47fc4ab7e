"""The functions of `flex_attention` are taken apart with the batch, and no others are."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import and_masks, create_block_mask

from pipecompile.capture.batch import read_batch
from pipecompile.ir.structure import take_apart
from tests.support.flex import FlexNet, causal, documents, within


class Within:
    def __init__(self, document):
        self.document = document

    def __call__(self, b, h, q, k):
        return self.document[b, q] == self.document[b, k]


CAPTURES = {
    "a closure": lambda document: and_masks(within(document), causal),
    "a default": lambda document: lambda b, h, q, k, ids=document: ids[b, q] == ids[b, k],
    "a partial": lambda document: partial(lambda ids, b, h, q, k: ids[b, q] == ids[b, k], document),
    "an object": Within,
}


@pytest.mark.parametrize("name", CAPTURES)
def test_masks_for_other_documents_differ_only_in_their_tensors(name):
    joined, apart = torch.zeros(1, 2), torch.tensor([[0.0, 1.0]])
    (first, _), (second, leaves) = (
        take_apart(create_block_mask(CAPTURES[name](document), 1, None, 2, 2, device="cpu"))
        for document in (joined, apart)
    )
    assert first == second and leaves[0] is apart
    assert not first.fill(leaves).mask_mod(*torch.tensor([0, 0, 1, 0]))


def test_a_mod_is_rebuilt_around_other_tensors():
    def scaled(weights, factor):
        held = SimpleNamespace(tables={"weights": [weights]})
        return lambda s, b, h, q, k, *, shift=1: s * held.tables["weights"][0][k] * factor + torch.tensor(shift)

    weights = torch.ones(2)
    structure, leaves = take_apart(scaled(weights, 2))
    assert len(leaves) == 1 and leaves[0] is weights
    assert structure.fill([torch.tensor([3.0, 5.0])])(1, 0, 0, 0, 1) == 11
    assert structure == take_apart(scaled(torch.zeros(2), 2))[0] != take_apart(scaled(weights, 3))[0]


def test_what_stays_in_a_mod():
    model, log = nn.BatchNorm1d(2), []
    weight, mean = model.weight, model.running_mean
    structure, leaves = take_apart(lambda s, b, h, q, k: (weight, mean, log), model=model)
    assert not leaves
    assert list(map(id, structure.fill([])(*range(5)))) == [id(weight), id(mean), id(log)]


def test_other_functions_stay_whole():
    table, calls = torch.ones(2), 0

    def counting(b, h, q, k):
        nonlocal calls
        calls += 1
        return table[q]

    functions = [causal, counting, lambda x: x * table]
    structure, leaves = take_apart(functions)
    assert not leaves and structure.fill([]) == functions


def test_a_masks_tensors_are_named_and_its_lists_do_not_decide_the_rows():
    mask = create_block_mask(within(documents(6)), None, None, 12, 12, device="cpu")
    batch = read_batch(FlexNet(None), (), {"mask": mask, "x": torch.ones(6, 12, 4)})
    assert batch.axes == {"mask.document": 0, "x": 0} and "mask.kv_indices" in batch.tensors
