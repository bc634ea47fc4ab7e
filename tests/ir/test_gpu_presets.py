"""The GPU presets. A new row of PRESETS is tested here with no change to this file."""

import pytest

from pipecompile import Hardware, LayerCost, plan_layers
from pipecompile.ir.gpu_presets import ALIASES, PRESETS


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_plausible_and_can_be_planned_for(name):
    gpu = Hardware.preset(name.upper())
    assert 2**30 < gpu.memory < 2**42, "the memory is in GiB"
    assert gpu.flops >= gpu.float32_flops > 1e11
    assert max(gpu.attention_flops, gpu.flops) < 1.1 * gpu.peak_flops and gpu.host_memory <= 200 * 2**30
    assert gpu.memory_bandwidth > max(gpu.link_bandwidth, gpu.host_bandwidth)
    assert gpu.link_bandwidth >= gpu.network_bandwidth
    assert plan_layers([LayerCost(1e-3)] * 2, 2, 2, schedule="1f1b", hardware=name).hardware == (gpu, gpu)


def test_no_two_presets_are_equal():
    """The report finds a preset's name by its figures."""
    assert len(set(PRESETS.values())) == len(PRESETS)


def test_a_new_preset_needs_only_a_row(monkeypatch):
    monkeypatch.setitem(PRESETS, "x1", PRESETS["h100"]._replace(gibibytes=24))
    assert plan_layers([LayerCost(1e-3)], 1, 1, schedule="1f1b", hardware="x1").hardware[0].memory == 24 * 2**30
    with pytest.raises(ValueError, match="x1"):
        Hardware.preset("unknown")


def test_a_gpu_may_go_by_its_longer_name():
    assert [Hardware.preset(name) for name in ALIASES] == [Hardware.preset(name) for name in ALIASES.values()]
