"""Measuring the links: when it happens, what a plan takes from it, and what a failure does."""

import logging
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile import LayerCost
from pipecompile.costs import host
from pipecompile.costs.devices import NOMINAL, this_machine
from pipecompile.driver import launch, links
from pipecompile.runtime import link_timing
from tests.support.models import WIDTH, rows
from tests.support.strict import StrictCluster

LATENCY, BANDWIDTH, HOST_BANDWIDTH = 0.02, 1e7, 4e8


class MeasuringCluster(StrictCluster):
    """Measuring may open connections. It keeps the names of its commands."""

    def __init__(self, ranks, device, nodes):
        super().__init__(ranks, device)
        self.commands, self.nodes = [], nodes

    def call(self, command, arguments, facts=dict):
        self.commands.append(command.__name__)
        if command.__name__ == "time_links":
            self.pairs = arguments(0)[0]
            self.opened |= {pair for first in self.pairs for pair in ((first, first + 1), (first + 1, first))}
        return super().call(command, arguments, facts)

    def gather(self, value):
        return self.nodes if self.nodes and value == launch.node() else [value]


@pytest.fixture
def assumed_links(monkeypatch, tmp_path):
    """In place of the general fixture: links count as real, and the cache is empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def clusters(monkeypatch, strict_ranks):
    """Transfers and copies really run, on the strict transport, and the clock says what they would have taken."""

    def seconds(action, device):
        action()
        if not hasattr(action, "args"):
            return [2 * link_timing.MOST_BYTES[device.type] / HOST_BANDWIDTH]
        *_, message, round_trips = action.args
        return [2 * round_trips * (LATENCY + (len(message) - 1) / BANDWIDTH)]

    class Clusters(list):
        nodes = None

    def open_cluster(options, kind):
        opened.append(MeasuringCluster(options.gpus, kind, opened.nodes))
        return opened[-1]

    opened = Clusters()
    monkeypatch.setattr(link_timing, "_seconds", seconds)
    monkeypatch.setattr(link_timing, "MOST_BYTES", {"cpu": 2**18, "cuda": 2**18})
    monkeypatch.setattr(launch, "open_cluster", open_cluster)
    monkeypatch.setattr(links, "has_real_links", lambda cluster: True)
    return opened


def compiled(gpus=2, example=False, seconds=1e-3, **options):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(gpus)))
    if example:
        options |= {"example_inputs": rows(8), "example_target": rows(8)}
    options = {"schedule": "1f1b", "microbatches": 2, "costs": {nn.Linear: LayerCost(seconds)}, **options}
    return pipecompile.compile(model, gpus, loss_fn=nn.MSELoss(), **options)


def stepped(pipe):
    pipe.step(rows(8), target=rows(8))
    return pipe


def sources(pipe):
    return {kind: link["source"] for kind, link in pipe.report_data()["links"].items()}


@pytest.mark.models
def test_a_first_call_measures_and_later_pipelines_read_the_cache(clusters, device):
    pipe = stepped(stepped(compiled(3)))
    hardware = pipe.plan.hardware[0]
    assert (hardware.link_bandwidth, hardware.host_bandwidth) == pytest.approx((BANDWIDTH, HOST_BANDWIDTH), rel=1e-3)
    assert hardware.link_latency == pytest.approx(LATENCY)
    assert hardware.link_load < 0.02 and hardware.context_memory == NOMINAL[device].context_memory
    assert "Links: 0.01 GB/s between ranks (measured), 0.4 GB/s to the host (measured)." in pipe.report()
    assert clusters[0].commands.count("time_links") == 1 and clusters[0].pairs == [0, 1]

    again = compiled(3, example=True)
    assert not clusters[1].commands and again.plan.hardware[0].link_bandwidth == hardware.link_bandwidth
    assert sources(stepped(again)) == {"link": "cached", "host": "cached"} and "time_links" not in clusters[1].commands
    assert sources(compiled(2, example=True)) == {"link": "assumed", "host": "assumed"}


def test_a_plan_from_before_the_ranks_stays_and_the_log_tells_of_a_large_difference(clusters, caplog):
    pipe = compiled(example=True)
    plan = pipe.plan
    assert not clusters[0].commands
    with caplog.at_level(logging.WARNING, "pipecompile"):
        assert stepped(stepped(pipe)).plan is plan and sources(pipe)["link"] == "assumed"
        assert caplog.text.count("compile again for a plan that uses them") == 1
        stepped(compiled(3, example=True, seconds=1))
        assert caplog.text.count("compile again") == 1 and "time_links" in clusters[1].commands
    assert sources(compiled(example=True))["link"] == "cached"


def test_nothing_is_measured_for_given_hardware_a_given_plan_or_a_guess(clusters):
    given = stepped(compiled(hardware="h100"))
    stepped(compiled(plan=given.plan, costs=None))
    assert sources(given) == {} and "Links" not in given.report()
    assert sources(compiled())["host"] == "assumed"
    assert not any("time_links" in cluster.commands for cluster in clusters)


@pytest.mark.models
def test_one_further_pair_stands_for_the_network_between_replicas(clusters, device):
    clusters.nodes = ["a", "a", "b", "b", "c", "c"]
    pipe = stepped(compiled(6, replicas=3))
    assert clusters[0].pairs == [0, 1] and sources(pipe) == dict.fromkeys(("link", "network", "host"), "measured")
    assert pipe.plan.hardware[0].ranks_per_node == 2
    cached = stepped(compiled(6, replicas=3)).plan.hardware[0]
    assert pipe.plan.hardware[0].network_bandwidth == cached.network_bandwidth == pytest.approx(BANDWIDTH, rel=1e-3)
    assert pipe.plan.hardware[0].context_memory == cached.context_memory + NOMINAL[device].connection_memory


def test_what_cannot_be_measured_is_assumed_and_training_goes_on(clusters, monkeypatch):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    allocate, calls = link_timing._buffer, []

    def first_message_fails(size, device):  # at one end only
        calls.append(size)
        return None if size == link_timing.LEAST_BYTES and calls.count(size) == 1 else allocate(size, device)

    monkeypatch.setattr(os, "pwritev", full_disk)
    monkeypatch.setattr(link_timing, "_buffer", first_message_fails)
    assert sources(stepped(compiled())) == {"link": "assumed", "host": "assumed"}
    assert sources(stepped(compiled())) == {"link": "measured", "host": "assumed"}


@pytest.mark.slow
@pytest.mark.processes
def test_workers_measure_real_links():
    with compiled(device="cpu") as pipe:
        assert sources(stepped(pipe)) == {"link": "measured", "host": "measured"}


def test_the_hosts_room_follows_control_groups_and_the_temporary_folder(monkeypatch, tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "memory").mkdir()
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("8000000\n")
    (tmp_path / "memory/memory.limit_in_bytes").write_text("4000000\n")
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert host.host_memory() > 10**8
    (tmp_path / "own").write_text("0::/job/step\n")
    assert host.host_memory(2) == 4_000_000
    (tmp_path / "own").write_text("5:cpu:/\n4:memory:/seen/only/outside\n0::/job/step\n")
    assert host.room_to_offload(torch.device("cuda"), 2) == 1_500_000

    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=5000))
    assert this_machine(torch.device("cpu"), 2).host_memory == 2048
