"""Hardware from a JSON or TOML file."""

import json
from dataclasses import asdict, replace

import pytest

from pipecompile import Hardware, LayerCost, plan_layers

JSON = '{"preset": "A100", "memory": "48GiB", "link_bandwidth": "25 GB/s", "flops": 165e12, "ranks_per_node": 4}'
TOML = 'preset = "A100"  # nearly\nmemory = "48GiB"\nlink_bandwidth = "25 GB/s"\nflops = 165e12\nranks_per_node = 4\n'


def hardware_of(given):
    return plan_layers([LayerCost(1, 1, 1)], 1, 1, schedule="1f1b", hardware=given).hardware[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("rig.json", JSON), ("rig.toml", TOML)], ids=["json", "toml"])
def test_fields_go_over_the_preset(name, text, encoding, tmp_path):
    path = tmp_path / name
    path.write_text(text, encoding=encoding, newline="\r\n")
    expected = replace(Hardware.preset("a100"), memory=48 * 2**30, link_bandwidth=25e9, flops=165e12, ranks_per_node=4)
    expected = replace(expected, collective_bandwidth=200e9 * (25 / 160), attention_flops=203e12 * (165 / 228))
    assert hardware_of(path) == hardware_of([str(path)]) == hardware_of(expected)


def test_a_preset_keeps_no_figure_that_the_file_contradicts(tmp_path):
    (tmp_path / "rig.toml").write_text('preset = "a100"\nflops = 2e15\nattention_flops = 1e15\nlink_bandwidth = inf')
    hardware = hardware_of(tmp_path / "rig.toml")
    assert (hardware.peak_flops, hardware.collective_bandwidth, hardware.attention_flops) == (None, None, 1e15)


@pytest.mark.parametrize("hardware", [Hardware.preset("h100"), Hardware(link_latency=3, memory=60)])
def test_every_field_may_be_given_and_without_a_preset_in_any_unit(hardware, tmp_path):
    (tmp_path / "rig.json").write_text(json.dumps(asdict(hardware)))
    assert hardware_of(tmp_path / "rig.json") == hardware_of(hardware)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('preset = "h1000"', "preset = 'h1000' is not a preset; did you mean 'h100'"),
        ("preset = 4090", "preset must be text, not 4090"),
        ('Memroy = "48GiB"', "unknown key 'Memroy'; did you mean 'memory'"),
        ('memory = "lots"', "memory='lots' is not a size"),
        ("memory = -1", "memory must be above 0"),
        ("memory = nan", "memory must be above 0"),
        ("memory = true", "memory must be a number, not True"),
        ('memory = "1e9TiB"', "memory is .* over the limit of 1e\\+15"),
        (f"speed = {10**400}", "speed is .* over the limit"),
        ("ranks_per_node = 8.0", "ranks_per_node must be a whole number, not 8.0"),
        ("ranks_per_switch = 1_000_000_000", "ranks_per_switch is 1000000000, over the limit"),
        ('network_bandwidth = "100Gb/s"', "network_bandwidth is '100Gb/s', which may be bits"),
        ('preset = "h100"\nmemory = 48', 'memory is 48, which seems to be in another unit.*"48GiB"'),
        ('preset = "h100"\nlink_latency = 10', "link_latency is 10, which seems to be in another unit"),
        ('preset = "h100"\nmemory = 48GiB', "not valid TOML.*line 2"),
        ("speed = " + "[" * 10**4, "nested too deeply"),
        ("#" * 10**5, "larger than 64.0 KiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_with_its_field(text, message, tmp_path):
    (tmp_path / "rig.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"rig\.toml cannot be used: .*{message}"):
        hardware_of(tmp_path / "rig.toml")
