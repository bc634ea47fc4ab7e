"""Python state that changes only on some calls gives eager's results, or an error."""

import numpy as np
import pytest
import torch
from torch import nn

import pipecompile
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import Net, around, rows
from tests.support.sweeps import cases


def running_max(net, h):
    net.longest = max(net.longest, h.shape[1])
    return h / net.longest


def lengths_seen(net, h):
    if h.shape[1] not in net.seen:
        net.seen.append(h.shape[1])
    return h / len(net.seen)


def flag_set_once(net, h):
    if h.shape[1] > 4:
        net.longest = True
    return 2 * h if net.longest else h


def table_for_the_longest(net, h):
    if h.shape[1] > net.longest:
        net.longest, net.table = h.shape[1], torch.arange(h.shape[1])[:, None] / h.shape[1]
    return h + net.table[: h.shape[1]]


def counted_switches(net, h):
    if h.shape[1] != net.longest:
        net.longest, net.switches = h.shape[1], net.switches + 1
    return h * (1 + (net.switches > 3))


def growing_cache(net, h):
    if h.shape[1] > net.longest:
        net.longest, net.table = h.shape[1], torch.arange(h.shape[1])[:, None].sin()
    return h + net.table[: h.shape[1]]


def cache_for_one_length(net, h):
    if h.shape[1] != net.longest:
        net.longest, net.table = h.shape[1], torch.arange(h.shape[1])[:, None] / h.shape[1]
    return h + net.table


def cache_in_a_new_buffer(net, h):
    if not hasattr(net, "ramp") or net.ramp.shape[0] < h.shape[1]:
        net.register_buffer("ramp", torch.arange(h.shape[1])[:, None].sin(), persistent=False)
    return h + net.ramp[: h.shape[1]]


def stored_length(net, h):
    net.longest, net.table = h.shape[1], h.detach()
    return h / net.longest


def stateful(middle):
    return around(middle, longest=0, switches=0, table=None, seen=[])


MATTERS = {
    middle.__name__: middle
    for middle in (running_max, lengths_seen, flag_set_once, table_for_the_longest, counted_switches)
}
HARMLESS = {
    middle.__name__: middle for middle in (growing_cache, cache_for_one_length, cache_in_a_new_buffer, stored_length)
}


@pytest.mark.parametrize("name", cases(MATTERS, ["running_max", "table_for_the_longest"]))
def test_state_that_matters_is_followed(name):
    pipe, reference = compile_with_reference(stateful(MATTERS[name]), 1, microbatches=2)
    for length in (3, 5, 3, 6, 4):
        assert_step_matches(pipe, reference, rows(4, length))


@pytest.mark.parametrize("name", cases(HARMLESS, ["growing_cache"]))
def test_state_that_does_not_matter_costs_no_new_trace(name):
    model = stateful(HARMLESS[name])
    pipe, reference = compile_with_reference(model, 1, microbatches=2)
    for length in (5, 5, 6, 3, 7, 2, 5):
        assert_step_matches(pipe, reference, rows(8, length))
    assert (pipe._compiler.traces, model.table) == (1, None)


@pytest.mark.slow
def test_a_script_can_read_and_reset_a_number():
    model = stateful(running_max)
    pipe, reference = compile_with_reference(model, 1, example_inputs=rows(4, 9))
    assert model.longest == 0
    assert_step_matches(pipe, reference, rows(4, 5))
    assert model.longest == 5
    model.longest = reference.longest = 0
    assert_step_matches(pipe, reference, rows(4, 3))


LARGEST = 0


def in_a_global():
    globals()["LARGEST"] = 0

    def largest(value):
        global LARGEST
        LARGEST = max(LARGEST, value)
        return LARGEST

    return largest


def in_a_closure():
    kept = 0

    def largest(value):
        nonlocal kept
        kept = max(kept, value)
        return kept

    return largest


def in_a_new_class_attribute():
    class Record:
        def __call__(self, value):
            Record.kept = max(getattr(Record, "kept", 0), value)
            return Record.kept

    return Record()


def in_a_deep_object():
    class Link:
        def __init__(self, inner):
            self.inner, self.kept = inner, 0

    chain = Link(Link(Link(Link(Link(None)))))

    def largest(value):
        last = chain.inner.inner.inner.inner
        last.kept = max(last.kept, value)
        return last.kept

    return largest


HOMES = {home.__name__: home for home in (in_a_global, in_a_closure, in_a_new_class_attribute, in_a_deep_object)}


@pytest.mark.parametrize("name", cases(HOMES, ["in_a_deep_object"]))
def test_a_running_maximum_of_values(name):
    largest, x = HOMES[name](), rows()
    model = Net(lambda net, x, top: net.chain(x).mean() / largest(int(top)))
    pipe = pipecompile.compile(model, 1)
    losses = torch.stack([pipe.step(x, torch.tensor(top)) for top in (1, 2, 1)])
    torch.testing.assert_close(losses, model.chain(x).mean() / torch.tensor([1, 2, 2]))


def test_an_activation_that_only_another_call_reads_is_refused():
    def middle(net, h):
        if net.training:
            net.table = h.detach().mean(0)
        return h if net.training or net.table is None else h - net.table

    pipe = pipecompile.compile(stateful(middle), 1)
    pipe.step(rows())
    with pytest.raises(pipecompile.CaptureError, match=r"depends on model.table, .*test_carried_state.py:\d+"):
        pipe.eval()(rows())


@pytest.mark.slow
def test_an_array_that_each_call_fills():
    def middle(net, h):
        net.table[:] = int(h.shape[1])
        return h * torch.from_numpy(net.table)

    pipe, reference = compile_with_reference(around(middle, table=np.zeros(8, "float32")), 1)
    for length in (2, 3, 2):
        assert_step_matches(pipe, reference, rows(4, length))


def test_a_counter_in_a_tensor_attribute_is_refused():
    def middle(net, h):
        net.table = net.table + 1
        return h * net.table

    model = stateful(middle)
    model.table = torch.ones(())
    with pytest.raises(pipecompile.CaptureError, match=r"each call of the model changes model.table"):
        pipecompile.compile(model, 1).step(rows())


@pytest.mark.slow
def test_a_recurrent_layer_serves_training_and_evaluation():
    model, x = around(lambda net, h: net.gru(h)[0], gru=nn.GRU(8, 8, batch_first=True)), rows(4, 2)
    pipe, reference = compile_with_reference(model, 1)
    assert_step_matches(pipe, reference, x)
    torch.testing.assert_close(pipe(x), reference(x))


@pytest.mark.slow
def test_dynamic_rotary_embeddings():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=11,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=4,
        initializer_range=0.5,
        rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
    )
    pipe, reference = compile_with_reference(transformers.LlamaForCausalLM(config), 1, microbatches=2)
    for length in (9, 6, 3, 6):
        ids = torch.randint(11, (2, length))
        assert_step_matches(pipe, reference, input_ids=ids, labels=ids, use_cache=False)
