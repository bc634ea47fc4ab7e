"""With replicas on a slow link, the last W tasks are put off so that they hide the reduction."""

from dataclasses import replace

import pytest
from torch import nn

from pipecompile import Hardware, LayerCost
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.overlapping import overlapping_orders
from pipecompile.planner.planning import rough_plan
from pipecompile.planner.problem import Problem
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import Net, rows

LAYER = LayerCost(1, 1, 1, saved_bytes=1, kept_bytes=1, gradient_bytes=12)


def alternatives(ranks=1, schedule="auto", barrier=False, **hardware):
    """Each layer's reduction takes as long as six of its W tasks."""
    hardware = (Hardware(**{"link_bandwidth": 1} | hardware),) * ranks
    problem = Problem((LAYER,) * 8 * ranks, hardware, 8, replicas=2, barrier=barrier, reverses_backward=barrier)
    plan = rough_plan([problem], Constraints("zero_bubble"))
    return plan, [each.plan() for each in overlapping_orders(plan, problem, Constraints(schedule))]


@pytest.mark.parametrize(("ranks", "barrier"), [(1, False), (2, False), (2, True)])
def test_most_of_the_reduction_is_hidden(ranks, barrier):
    plain, (best, *_) = alternatives(ranks, barrier=barrier)
    assert plain.after_step.reduction == 48 - 8
    assert best.iteration_time < plain.step_time + 48 / 2
    assert best.reverses_backward == barrier


def test_memory_limits_how_many_are_put_off():
    plain, (best, *_) = alternatives(memory=40)
    assert max(best.peak_memory) <= 40 and plain.step_time + 48 / 4 < best.iteration_time < plain.iteration_time


@pytest.mark.parametrize("options", [{"schedule": "zero_bubble"}, {"link_bandwidth": 100}])
def test_a_named_schedule_and_a_fast_link_keep_their_order(options):
    assert alternatives(**options)[1] == []


@pytest.mark.parametrize("recompute", [False, True])
def test_the_gradients_are_eagers(recompute):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(8)))
    layers[6][0].weight = layers[1][0].weight
    model = Net(lambda net, x: net.layers(x).square().mean(), layers=layers)
    hardware = replace(Hardware(), float32_flops=1e5, link_bandwidth=2e3)
    pipe, reference = compile_with_reference(
        model, 2, replicas=2, microbatches=4, hardware=hardware, recompute=recompute
    )
    assert_step_matches(pipe, reference, rows(64))
    assert [task.kind for task in pipe.plan.orders()[0][-8:]] == ["W"] * 8
    assert_step_matches(pipe, reference, rows(5))
