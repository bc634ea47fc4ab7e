"""What each pass of stages/ does to a small graph."""

from dataclasses import replace
from functools import partial

import torch

from pipecompile.ir.plan import RECOMPUTE_ALL
from pipecompile.ir.stage import StagePlan
from pipecompile.passes import offload, partition, recompute, seed_random, split_backward
from pipecompile.passes.analysis.units import CutPoints
from tests.support.passes import Function, assert_printed, assert_rewrites, graph_before


def two_layers(activation=torch.tanh):
    """The joint graph, and its two units."""
    model = Function(lambda m, x: activation(x @ m.u @ m.v).sum(), u=[4, 4], v=[4, 4])
    joint = graph_before(split_backward, model, torch.randn(3, 4))
    return joint, CutPoints(joint, joint.sizes).units()


def last_stage(activation=torch.tanh, **decisions):
    joint, units = two_layers(activation)
    stages, _ = partition(split_backward(joint, units), units.starts)
    return replace(stages[1], plan=StagePlan(joint.sizes, **decisions))


def test_split_backward_leaves_in_b_what_an_earlier_layer_waits_for():
    joint, units = two_layers()
    assert_rewrites(
        partial(split_backward, units=units),
        joint,
        phases="B W",
        before="""
            B: v2 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: v3 = tanh_backward(v2, v1)
            B: addmm_(grad(v), t(v0), v3)
            B: addmm_(grad(u), t(input(x)), mm(v3, t(weight(v))))
        """,
        after="""
            B: v2 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: v3 = tanh_backward(v2, v1)
            W: addmm_(grad(v), t(v0), v3)
            B: v4 = mm(v3, t(weight(v)))
            B: v5 = t(input(x))
            W: addmm_(grad(u), v5, v4)
        """,
    )


def test_partition_sends_between_stages_and_saves_between_phases():
    joint, units = two_layers()
    stages, channels = partition(split_backward(joint, units), units.starts)
    assert [channel.name for channel in channels] == ["F0>F1", "B1>B0"]
    assert_printed(
        stages[0],
        """
            F: send(mm, mm(input(x), weight(u)), to_stage=1)
            B: save(d_mm, recv(d_mm, from_stage=1))
            W: v0 = t(input(x))
            W: addmm_(grad(u), v0, load(d_mm))
        """,
    )
    assert_printed(
        stages[1],
        """
            F: v0 = recv(mm, from_stage=0)
            F: save(mm, v0)
            F: v1 = tanh(mm(v0, weight(v)))
            F: save(tanh, v1)
            F: output(0, sum(v1))
            B: v0 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: v1 = tanh_backward(v0, load(tanh))
            B: save(d_tanh, v1)
            B: send(d_mm, mm(v1, t(weight(v))), to_stage=0)
            W: addmm_(grad(v), t(load(mm)), load(d_tanh))
        """,
    )


def test_recompute_keeps_a_checkpoint_in_place_of_the_activations():
    assert_rewrites(
        recompute,
        last_stage(levels=((0, RECOMPUTE_ALL),)),
        phases="F R",
        before="""
            F: v0 = recv(mm, from_stage=0)
            F: save(mm, v0)
            F: v1 = tanh(mm(v0, weight(v)))
            F: save(tanh, v1)
            F: output(0, sum(v1))
        """,
        after="""
            F: v0 = recv(mm, from_stage=0)
            F: checkpoint(mm, v0)
            F: output(0, sum(tanh(mm(v0, weight(v)))))
            R: v0 = load(mm)
            R: save(mm, v0)
            R: save(tanh, tanh(mm(v0, weight(v))))
        """,
    )


def test_offload_names_the_saved_values_and_waits_for_them():
    assert_rewrites(
        offload,
        last_stage(is_offloaded=True),
        phases="F B",
        before="""
            F: v0 = recv(mm, from_stage=0)
            F: save(mm, v0)
            F: v1 = tanh(mm(v0, weight(v)))
            F: save(tanh, v1)
            F: output(0, sum(v1))
            B: v0 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: v1 = tanh_backward(v0, load(tanh))
            B: save(d_tanh, v1)
            B: send(d_mm, mm(v1, t(weight(v))), to_stage=0)
        """,
        after="""
            F: v0 = recv(mm, from_stage=0)
            F: save(mm, v0)
            F: v1 = tanh(mm(v0, weight(v)))
            F: save(tanh, v1)
            F: output(0, sum(v1))
            F: offload(["mm", "tanh"])
            B: reload()
            B: v0 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: v1 = tanh_backward(v0, load(tanh))
            B: save(d_tanh, v1)
            B: send(d_mm, mm(v1, t(weight(v))), to_stage=0)
        """,
    )


def test_seed_random_seeds_each_draw():
    stage = last_stage(lambda h: h + torch.rand_like(h))
    assert_rewrites(
        seed_random,
        stage,
        phases="F",
        before="""
            F: v0 = recv(mm, from_stage=0)
            F: save(mm, v0)
            F: v1 = mm(v0, weight(v))
            F: output(0, sum(add(v1, rand_like(v1))))
        """,
        after="""
            F: v0 = recv(mm, from_stage=0)
            F: save(mm, v0)
            F: v1 = mm(v0, weight(v))
            F: seed(0, has_rows=True)
            F: output(0, sum(add(v1, rand_like(v1))))
        """,
    )
