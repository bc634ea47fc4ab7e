"""The reduction and the update that follow a step, on figures that can be checked by hand."""

import pytest

from pipecompile import Hardware, LayerCost, plan_layers
from pipecompile.ir.iteration import collective_time
from pipecompile.planner.replay import for_replicas

MACHINE = Hardware(link_bandwidth=10, collective_bandwidth=25, network_bandwidth=2, ranks_per_node=8)


@pytest.mark.parametrize(
    ("depth", "replicas", "bandwidth"),
    [
        (1, 2, 10),  # one link
        (1, 8, 25),
        (1, 16, 16),  # eight network links
        (4, 4, 4),  # two
        (8, 2, 2),
        (16, 2, 2),
    ],
)
def test_a_ring_is_as_fast_as_its_narrowest_place(depth, replicas, bandwidth):
    moved = 64 * (replicas - 1) / replicas
    assert collective_time(64, MACHINE, depth, replicas) == pytest.approx(moved / bandwidth)


@pytest.mark.parametrize(("gradient_bytes", "exposed"), [(40, 0), (100, 2)])
def test_the_last_w_hides_the_reduction_and_the_replicas_share_the_update(gradient_bytes, exposed):
    layer = LayerCost(1, 1, 3, gradient_bytes=gradient_bytes, trained_bytes=20, update_time=4)
    alone = plan_layers([layer], 1, 2, schedule="zero_bubble", hardware=MACHINE)
    assert (alone.step_time, alone.iteration_time) == (10, 10 + 4)
    assert for_replicas(alone, 2).iteration_time == 10 + exposed + 4 / 2 + 1
