"""Any value may cross a cut, and a cut may fall anywhere."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pipecompile
from pipecompile.passes.analysis.units import CutPoints, Units
from tests.support.eager import assert_step_matches, check, compile_with_reference
from tests.support.models import WIDTH, Net, TiedLM, around, mlp, rows, text

EVERY_LAYER = {"gpus": 4, "split_at": ["b", "c", "d"]}


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda h: h.argsort(-1), lambda h, order: h.gather(-1, order)),
        (lambda h: h > 0, lambda h, mask: h * mask),
        (lambda h: h.shape[1], lambda h, length: h / length),
        (lambda h: None, lambda h, nothing: h if nothing is None else -h),
        (lambda h: h.transpose(1, 2), lambda h, other: h + other.transpose(1, 2).view(h.shape[0], -1).view_as(h)),
        (lambda h: h[:, :1].expand_as(h), lambda h, other: h * other),
        (lambda h: h[:, :0], lambda h, empty: torch.cat([h, empty], 1)),
        (lambda h: torch.complex(h, h).conj(), lambda h, other: h * other.imag),
        (lambda h: h.double(), lambda h, other: h * other.float()),
        (lambda h: h.mean(), lambda h, mean: h.square().mean() + mean),
        (lambda h: h.mT.contiguous(), lambda h, t: h + t.mT.sin().as_strided(h.shape, (24, 1, 3))),
    ],
    ids=["int64", "bool", "size", "None", "transposed", "expanded", "empty", "conjugate", "double", "mean", "strided"],
)
def test_values_that_skip_stages(make, use):
    def body(net, x):
        h = net.a(x)
        early = make(h)
        return use(net.d(net.c(net.b(h).tanh()).tanh()), early).mean()

    assert_step_matches(*compile_with_reference(Net(body), **EVERY_LAYER), rows(7, 3))


def test_a_skip_goes_straight_to_its_reader():
    def body(net, x):
        first = net.a(x)
        return (net.d(net.c(net.b(first).tanh()).tanh()) * first * x).mean()

    pipe = check(Net(body), rows(), **EVERY_LAYER)
    assert "F0>F3" in pipe.ranks[0].code
    assert pipe.stages[1].code.count("from_stage=0") == pipe.stages[2].code.count("ctx.recv(") - 1 == 1


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(width, 2 * width, 3, 2, 1) for width in (2, 4, 8))
        self.up = nn.ModuleList(nn.ConvTranspose2d(width, width // 2, 2, 2) for width in (16, 8, 4))
        self.norm = nn.GroupNorm(2, 8)

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(x)
            x = layer(x).relu()
        for layer in self.up:
            x = layer(x) + skips.pop()
            x = self.norm(x) if x.shape[1] == 8 else x
        return x.square().mean()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_u_net(layout):
    check(UNet().to(memory_format=layout), torch.randn(5, 2, 16, 16).to(memory_format=layout), gpus=5)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.out = kind(WIDTH, WIDTH, num_layers=2, batch_first=True), nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.out(self.rnn(x)[0]).square().mean()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    check(Recurrent(kind), rows(5, 3))


@pytest.mark.slow
def test_an_encoder_read_by_every_decoder_layer():
    transformer = nn.Transformer(WIDTH, 2, 1, 2, 16, dropout=0.0, batch_first=True)
    model = Net(lambda net, x, y: net.a(net.transformer(x, y)).square().mean(), transformer=transformer)
    check(model, rows(5, 4), rows(5, 3), gpus=4)


def test_tied_embedding_and_head():
    pipe = check(TiedLM(), **text())
    assert ["embed.weight" in stage.parameter_names for stage in pipe.stages] == [True, False, True]


def test_one_block_applied_four_times():
    block = nn.Linear(WIDTH, WIDTH)
    model = nn.Sequential(*[block, nn.Tanh()] * 4)
    pipe = check(model, rows(), target=rows(), loss_fn=F.mse_loss, gpus=4)
    assert all(stage.parameter_names == ("0.weight", "0.bias") for stage in pipe.stages)
    assert model[0].weight is model[6].weight is block.weight
    pipe.close()
    assert type(block.weight) is nn.Parameter


@pytest.mark.parametrize("trained", ["a", "b", "d"])
def test_only_one_layer_trains(trained):
    model = mlp().requires_grad_(False)
    model.get_submodule(trained).requires_grad_()
    pipe = check(model, rows(), **EVERY_LAYER)
    assert list(pipe.gradients()) == [f"{trained}.weight", f"{trained}.bias"]


def test_a_branch_that_the_loss_ignores_keeps_no_gradient():
    pipe = check(Net(lambda net, x: {"extra": net.b(x), "loss": net.d(net.a(x)).square().mean()}), rows(), gpus=2)
    assert "b.weight" not in pipe.gradients()
    assert "c.weight" in pipe.state_dict()


def in_place(net, x):
    h = net.a(x)
    view = h[:, :4]
    h.relu_()
    g = net.b(h).clone()
    part = g[:, :4]
    part += view
    g[:, 5] = 0
    g.sigmoid_()
    return (net.c(g).square() + part.sum(1, keepdim=True) + net.a.weight.softmax(0)[0]).mean()


@pytest.mark.slow
def test_every_pair_of_cuts_around_in_place_operators(monkeypatch):
    """Cuts that the planner would never choose: between a view and its write, or a weight and its use."""
    monkeypatch.setattr(CutPoints, "units", lambda self, at_least=1, forced=(): Units(tuple(forced or chosen(self))))
    places = []

    def chosen(cut_points):
        places[:] = cut_points._positions[1:]
        return [places[index] for index in pair]

    pair = (0, 1)
    check(Net(in_place), rows())
    assert len(places) > 12
    pairs = [*itertools.pairwise(range(len(places))), *random.Random(0).sample(_pairs(len(places)), 10)]
    for pair in pairs:  # noqa: B007
        check(Net(in_place), rows())


def _pairs(count):
    return list(itertools.combinations(range(count), 2))


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero_bubble"])
@pytest.mark.parametrize("microbatches", [1, 2, 7])
def test_every_schedule(schedule, microbatches):
    model = around(lambda net, h: h * net.a.bias)
    pipe = check(model, rows(), schedule=schedule, microbatches=microbatches, **EVERY_LAYER)
    assert (pipe.plan.schedule, pipe.plan.microbatches) == (schedule, microbatches)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, width), nn.Linear(width, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def stack(*widths):
    return Net(lambda net, x: net.blocks(x).mean(), blocks=nn.Sequential(*map(Block, widths)))


def test_a_cut_may_fall_inside_a_block():
    pipe = check(stack(WIDTH), rows(), gpus=2)
    assert pipe.stages[1].parameter_names == ("blocks.0.down.weight", "blocks.0.down.bias")


def test_seven_blocks_on_four_ranks():
    assert all(stage.parameter_names for stage in check(stack(*[WIDTH] * 7), rows(), gpus=4).stages)


def test_split_at_fixes_some_cuts_and_leaves_the_rest():
    pipe = check(stack(*[WIDTH] * 6), rows(), gpus=3, split_at=["blocks.5"])
    assert len(pipe.stages) == 3 and "blocks.5.up.weight" in [stage.parameter_names[0] for stage in pipe.stages]


def test_split_at_takes_a_container_that_is_never_called():
    model = Net(lambda net, x: net.tail[1](net.tail[0](net.chain(x))).mean(), tail=nn.ModuleList([Block(4), Block(4)]))
    assert check(model, rows(), gpus=2, split_at=["tail"]).stages[1].parameter_names[0] == "tail.0.up.weight"


@pytest.mark.parametrize(
    ("split_at", "message"),
    [
        (["blocks.1", "blocks.1.up"], "begin at the same place"),
        (["blocks.1", "blocks.2", "blocks.2.down"], "4 stages, but schedule='1f1b' has 3"),
        (["a"], "does no work"),
    ],
)
def test_impossible_split_at(split_at, message):
    with pytest.raises(pipecompile.PlanError, match=message):
        pipecompile.compile(stack(4, 4, 4), 3, example_inputs=rows(), split_at=split_at, schedule="1f1b")


def test_a_rank_may_go_without_parameters_when_layers_are_few():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    assert len(check(model, rows(), target=rows(), loss_fn=F.mse_loss, gpus=4).stages) == 4


def test_more_ranks_than_units():
    with pytest.raises(pipecompile.PlanError, match=r"only 1 layer to make 2 stages on 2 ranks. Use gpus=1"):
        pipecompile.compile(nn.Linear(WIDTH, WIDTH), 2, example_inputs=rows())
