"""The check of indices that comes before each step on a GPU. It runs on the host, so it is tested there."""

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile.capture.batch import read_batch
from pipecompile.driver.indices import IndexCheck
from tests.support.models import WIDTH, Net, TiedLM, rows, text
from tests.support.zoo import ZOO


def check(pipe, *args, **kwargs):
    batch = read_batch(pipe._model_and_loss.model, args, kwargs)
    executable = pipe._compiler.compile_call(batch, training=True)
    trace = executable.staged.padded_trace
    IndexCheck(executable, trace)(trace.bind(batch))


@pytest.mark.parametrize(
    ("name", "value", "rank"),
    [
        ("tokens", -1, 0),
        ("labels", 11, 1),
        pytest.param("tokens", 11, 0, marks=pytest.mark.slow),
        pytest.param("labels", -2, 1, marks=pytest.mark.slow),
    ],
)
def test_a_token_or_a_label_out_of_range(name, value, rank):
    pipe, batch = pipecompile.compile(TiedLM(), 2, schedule="1f1b"), text()
    check(pipe, **batch)
    batch[name][-1, -1] = value
    with pytest.raises(
        pipecompile.RankError, match=rf"(?s)stage {rank}, at .*models.py:\d+.*{value} is out.*'{name}'"
    ) as caught:
        check(pipe, **batch)
    assert caught.value.rank == rank


@pytest.mark.slow
def test_shifted_labels_and_a_text_longer_than_the_table_of_positions():
    model, inputs = ZOO["gpt2"]()
    pipe, tokens = pipecompile.compile(model, 2, hardware="a100"), inputs["input_ids"]
    check(pipe, input_ids=tokens, labels=tokens.index_fill(1, torch.tensor([0]), 10**6))  # the first is never read
    with pytest.raises(pipecompile.RankError, match="'labels'"):
        check(pipe, input_ids=tokens, labels=tokens.index_fill(1, torch.tensor([1]), 10**6))
    long = tokens.new_ones(len(tokens), model.config.n_positions + 1)
    with pytest.raises(pipecompile.RankError, match="length of the batch"):
        check(pipe, input_ids=long, labels=long)


@pytest.mark.parametrize(
    ("look_up", "allowed"),
    [(lambda net, h, at: h.gather(1, at[:, None]), 0), (lambda net, h, at: h * net.table[at], -WIDTH)],
)
def test_gathering_and_indexing(look_up, allowed):
    model = Net(lambda net, x, at: look_up(net, net.chain(x), at).mean(), table=nn.Parameter(rows(WIDTH)))
    pipe = pipecompile.compile(model, 2)
    check(pipe, rows(), torch.full([7], allowed))
    for wrong in (allowed - 1, WIDTH):
        with pytest.raises(pipecompile.RankError, match=f"{wrong} is out of bounds"):
            check(pipe, rows(), torch.full([7], wrong))


def test_indices_that_are_looked_up_by_others():
    order = torch.arange(WIDTH).flip(0)
    pipe = pipecompile.compile(Net(lambda net, x, at: net.chain(x).gather(1, order[at][:, None]).mean()), 2)
    with pytest.raises(pipecompile.RankError, match=f"{WIDTH} is out of bounds"):
        check(pipe, rows(), torch.full([7], WIDTH))


def test_a_refused_batch_leaves_the_gradients_and_the_buffers_of_the_step_before():
    def body(net, x, at):
        return net.chain(x * net.calls.add_(1).clone()).gather(1, at[:, None]).mean()

    pipe = pipecompile.compile(Net(body, calls=torch.zeros(())), 2)
    pipe.step(rows(), torch.full([7], 0))
    gradients = pipe.gradients()
    with pytest.raises(pipecompile.RankError, match="would fail"):
        pipe.step(rows(), torch.full([7], WIDTH))
    assert pipe.state_dict()["calls"] == 1
    torch.testing.assert_close(pipe.gradients(), gradients, rtol=0, atol=0)


def test_an_ignored_index_may_be_a_size():
    class Spans(nn.Sequential):
        def forward(self, x, starts):
            scores = super().forward(x).squeeze(-1)
            return nn.functional.cross_entropy(scores, starts, ignore_index=scores.size(1))

    pipe, x = pipecompile.compile(Spans(nn.Linear(4, 4), nn.Linear(4, 1)), 2, schedule="1f1b"), torch.randn(4, 7, 4)
    check(pipe, x, torch.tensor([1, 7, 2, 3]))
    with pytest.raises(pipecompile.RankError, match="8 is out of bounds"):
        check(pipe, x, torch.tensor([1, 8, 2, 3]))
