"""Links inside a machine and between machines are costed apart."""

from itertools import pairwise

import pytest

import pipecompile
from pipecompile import Hardware, LayerCost, Plan
from pipecompile.ir.costs import nodes_of, on_nodes
from tests.support.models import mlp, rows
from tests.support.strict import StrictCluster


def test_a_message_between_machines_takes_the_networks_time(tmp_path):
    hardware = Hardware(link_latency=1, link_bandwidth=10, ranks_per_node=2, network_latency=20, network_bandwidth=1)
    layers = [LayerCost(1, output_bytes=10)] * 4
    plan = pipecompile.plan_layers(layers, 4, 1, schedule="gpipe", hardware=hardware)
    assert [event.start for event in plan.timeline[:4]] == [0, 3, 34, 37]
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan


def test_copying_takes_both_ends_time_and_jitter_delays_a_message():
    layers, hardware = [LayerCost(4, output_bytes=10)] * 2, Hardware(link_bandwidth=10, link_load=0.5, jitter=0.25)
    first, second = pipecompile.plan_layers(layers, 2, 1, schedule="gpipe", hardware=hardware).timeline[:2]
    assert (first.end, second.start, second.end) == (4.5, 6.5, 11)


@pytest.mark.slow
def test_the_search_leaves_a_machine_once_if_the_network_is_slow():
    layers = [LayerCost(1, 1, 1, output_bytes=1)] * 8
    crossings = []
    for bandwidth in (1000, 0.1):
        hardware = Hardware(link_bandwidth=1000, ranks_per_node=2, network_bandwidth=bandwidth)
        placement = pipecompile.plan_layers(layers, 4, 6, hardware=hardware).placement
        crossings.append(sum(here // 2 != there // 2 for here, there in pairwise(placement)))
    assert crossings[0] > crossings[1] == 1


@pytest.mark.parametrize(
    ("nodes", "depth", "firsts"),
    [("aabb", 4, [0, 0, 2, 2]), ("abbb", 4, [0, 1, 1, 1]), ("aabb", 2, [0, 0]), ("aaaabb", 3, [0, 1, 1])],
)
def test_a_link_is_far_if_it_is_so_in_any_replica(nodes, depth, firsts):
    assert nodes_of(on_nodes([Hardware(ranks_per_node=1)] * depth, nodes)) == firsts


def test_the_jobs_machines_reach_the_plan(monkeypatch):
    monkeypatch.setattr(StrictCluster, "gather", lambda cluster, value: list("aab"))
    plan = pipecompile.compile(mlp(), 3, example_inputs=rows(), hardware="a100").plan
    assert nodes_of(plan.hardware) == [0, 0, 2]


@pytest.mark.parametrize(
    "fields", [{"ranks_per_node": 0}, {"ranks_per_node": 1.5}, {"network_bandwidth": 0}, {"network_latency": -1}]
)
def test_bad_figures(fields):
    with pytest.raises((ValueError, TypeError), match=next(iter(fields))):
        Hardware(**fields)
