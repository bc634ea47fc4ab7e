"""Nodes share a cost only if their formulas and their benchmarks are the same."""

import pytest
import torch

import pipecompile
from pipecompile.compiler import cost_model
from pipecompile.costs.benchmark import SyntheticCall
from pipecompile.costs.equal_calls import find_equal_calls
from pipecompile.costs.formulas import flops, is_free, traffic
from pipecompile.ir.sizes import size_symbol
from tests.support.single_calls import meta, node_of
from tests.support.zoo import ZOO

aten = torch.ops.aten


def test_shapes_strides_dtypes_and_constants_tell_calls_apart():
    nodes = [
        node_of(aten.sum.dim_IntList, meta(4, 4), [0]),
        node_of(aten.sum.dim_IntList, meta(4, 4), [1]),
        node_of(aten.sum.dim_IntList, meta(8, 4), [0]),
        node_of(aten.sum.dim_IntList, meta(4, 4).T, [0]),
        node_of(aten.sum.dim_IntList, meta(4, 4, dtype=torch.bfloat16), [0]),
    ]
    again = node_of(aten.sum.dim_IntList, meta(4, 4), [0])
    assert list(find_equal_calls([*nodes, again]).values()) == [*nodes, nodes[0]]


@pytest.mark.parametrize("name", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_a_models_layers_share_their_costs(name, monkeypatch):
    shares, sizes = [], {size_symbol("b"): 2, size_symbol("batch"): 4, size_symbol("s"): 16}

    def checked(nodes):
        calls = find_equal_calls(nodes)
        for node, first in calls.items():
            assert (flops(node), traffic(node)) == (flops(first), traffic(first))
            if not is_free(node):
                assert SyntheticCall.of(node, sizes) == SyntheticCall.of(first, sizes)
        shares.append(len(set(calls.values())) / sum(not is_free(node) for node in calls))
        return calls

    monkeypatch.setattr(cost_model, "find_equal_calls", checked)
    model, inputs = ZOO[name](num_hidden_layers=2)
    options = {"hardware": "h100", "microbatches": 1, "schedule": "1f1b", "schedule_tokens": False}
    pipecompile.compile(model, 1, example_inputs=inputs, **options)
    assert 0 < shares[0] < 0.6
