"""Every connection is open before the first step, and there are no others."""

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile import RankError
from pipecompile.runtime.connections import open_connections
from pipecompile.runtime.rank import Rank
from tests.support.eager import assert_same_tensors, assert_step_matches, compile_with_reference
from tests.support.models import Net, TiedLM, rows, text
from tests.support.strict import StrictCluster

CHAIN = {(0, 1), (1, 2), (2, 3)}
FOUR_STAGES = {"schedule": "1f1b", "microbatches": 2, "split_at": ["blocks.1", "blocks.2", "blocks.3"]}


def both_ways(pairs):
    return {*pairs, *(pair[::-1] for pair in pairs)}


def opened_at_the_first_step(pipe, monkeypatch, *args, **kwargs):
    found, run = [], Rank.run

    def noting(*arguments):
        found.append(set(pipe._session.cluster.opened))
        return run(*arguments)

    monkeypatch.setattr(Rank, "run", noting)
    pipe.step(*args, **kwargs)
    return found[0]


def test_the_strict_transport_refuses_a_pair_that_was_not_opened():
    def exchange(rank, source, target):
        if rank.index == source:
            rank.transport.send(torch.ones(1), target)()
        elif rank.index == target:
            rank.transport.recv(torch.ones(1), source)()

    cluster = StrictCluster(3)
    cluster.call(open_connections, lambda rank: ([(0, 1)],))
    cluster.call(exchange, lambda rank: (1, 0))
    with pytest.raises(RankError, match="from rank 2 to rank 0 was not opened"):
        cluster.call(exchange, lambda rank: (2, 0))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_ranks_of_a_tied_weight_connect_if_it_trains(monkeypatch, is_frozen):
    model = TiedLM()
    model.embed.requires_grad_(not is_frozen)
    pipe = pipecompile.compile(model, 4, **FOUR_STAGES)
    expected = CHAIN if is_frozen else CHAIN | {(0, 3)}
    assert opened_at_the_first_step(pipe, monkeypatch, **text()) == both_ways(expected)


def test_a_buffer_that_all_stages_only_read_connects_nobody(monkeypatch):
    def body(net, x):
        for layer in (net.a, net.b, net.c, net.d):
            x = layer(x) * net.gain
        return x.square().mean()

    pipe = pipecompile.compile(Net(body, gain=torch.rand(8)), 4, schedule="1f1b", split_at=["b", "c", "d"])
    assert opened_at_the_first_step(pipe, monkeypatch, rows()) == both_ways(CHAIN)
    assert pipe._session.weights.shards["gain"].ranks == [0, 1, 2, 3]


def test_replicas_meet_only_in_groups_of_counterparts(monkeypatch):
    pipe = pipecompile.compile(TiedLM(), 12, replicas=4, schedule="1f1b", split_at=["blocks.1", "blocks.3"])
    opened = opened_at_the_first_step(pipe, monkeypatch, **text())
    tied = pipe._session.weights.shards["embed.weight"].owner
    chains = {(rank, rank + 1) for rank in range(12) if rank % 3 < 2}
    assert opened == both_ways(chains | {(tied, tied + 2)})
    assert pipe._session.cluster.opened_groups == {range(position, 12, 3) for position in range(3)}


def test_a_split_weight_can_be_joined_from_owners_that_share_nothing_else(monkeypatch):
    monkeypatch.setattr("pipecompile.runtime.exchange.BUCKET_BYTES", 128)  # so a shard goes in two slices
    model = nn.Sequential(nn.Linear(8, 24, bias=False))
    options = {"split_layers": {"0": 4}, "schedule": "1f1b", "microbatches": 1, "loss_fn": nn.MSELoss()}
    pipe, reference = compile_with_reference(model, 6, replicas=2, **options)
    ours, theirs = (torch.optim.Adafactor(each.parameters()) for each in (model, reference))
    optimizers = pipe.optimizer(ours), theirs
    for _ in range(2):
        assert_step_matches(pipe, reference, rows(), target=torch.ones(7, 24), loss_fn=nn.MSELoss())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    owners = [shard.owner for shard in pipe._session.weights.shards.values()]
    assert owners[0] == 0 and 5 in owners  # another stage of another replica
    assert_same_tensors(pipe.state_dict(), reference.state_dict())
    assert all(source // 3 == target // 3 for source, target in pipe._session.cluster.opened)


def test_a_later_trace_opens_what_it_adds():
    model = TiedLM()
    model.embed.requires_grad_(False)
    pipe, reference = compile_with_reference(model, 4, **FOUR_STAGES)
    assert_step_matches(pipe, reference, **text())
    for each in (model, reference):
        each.embed.requires_grad_(True)
    assert_step_matches(pipe, reference, **text())
    assert pipe._session.cluster.opened == both_ways(CHAIN | {(0, 3)})
