"""The report as text, as HTML and as a trace."""

import json
import pickle
import re
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import pipecompile
from pipecompile import Hardware, LayerCost
from pipecompile.export.report import page as html_page
from pipecompile.export.report.analysis import memory_over_time
from pipecompile.export.report.modules import outline
from pipecompile.export.report.terminal import Report
from pipecompile.planner.replay import simulated
from tests.support.models import WIDTH, Net, TiedLM, rows, text


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, name):
        return sum(tag == name for tag, _ in self.tags)


def chain(times, gpus=2, hardware=None, **options):
    """Layers whose F, B and W each take these times, and which store 1,000 bytes."""
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in times))
    costs = {str(at): LayerCost(time, time, time, saved_bytes=1000) for at, time in enumerate(times)}
    x, options = rows(8), {"microbatches": 8, "schedule": "1f1b", "hardware": hardware or Hardware()} | options
    return pipecompile.compile(
        model, gpus, example_inputs=x, example_target=x, loss_fn=nn.MSELoss(), costs=costs, **options
    )


def test_figures_of_a_plan_that_can_be_worked_out_by_hand():
    pipe = chain([1, 1, 1, 3])
    data, report = pipe.report_data(), pipe.report()
    assert [stage["modules"] for stage in data["stages"]] == [("0", "1", "2"), ("3",)]
    assert [(stage["parameters"], stage["sent_bytes"]) for stage in data["stages"]] == [(192, 32), (64, 32)]
    assert data["step_time"] == pytest.approx(9 * 9, rel=1e-3)
    assert [rank["idle"] for rank in data["ranks"]] == pytest.approx([1 / 9] * 2, rel=1e-3)
    assert data["baseline"]["step_time"] == pytest.approx(6 + 8 * 12, rel=1e-3)
    assert "Gain: 1.26x" in report and "% given" in report and "0-2\n" in report
    assert "waiting for messages and for the pipeline to fill" in report
    assert json.loads(json.dumps(data, allow_nan=False))["format"] == "pipecompile report"


def test_the_report_starts_with_the_iteration_of_all_replicas():
    pipe = chain([1, 1], gpus=4, replicas=2, hardware=Hardware(link_bandwidth=100, peak_flops=50, memory=2**20))
    data, time = pipe.report_data(), pipe.plan.iteration_time
    assert (data["gpus"], data["replicas"], data["depth"], data["iteration_time"]) == (4, 2, 2, pytest.approx(time))
    assert data["step_time"] + data["exposed_reduction_time"] + data["update_time"] == pytest.approx(time)
    assert data["update_time"] > 0 and data["tokens_per_second_per_gpu"] is None
    assert data["rows_per_second_per_gpu"] == pytest.approx(8 / time / 4)
    assert data["model_flops"] == 5 * 2 * 8 * WIDTH**2  # the first layer's input needs no gradient
    assert data["mfu"] == pytest.approx(data["model_flops"] / time / (4 * 50))
    assert data["memory_headroom"] == 2**20 - max(pipe.plan.peak_memory) == 2**20 - data["peak_memory"]
    lines = pipe.report().splitlines()
    assert "4 custom ranks (2 replicas x 2 deep)" in lines[0] and "rows a second per GPU" in lines[2]
    assert [line.split()[0] for line in lines[1:6]] == ["Iteration", "Throughput", "MFU", "Peak", "Host"]
    assert chain([1, 1]).report_data()["mfu"] is None and "MFU" not in chain([1, 1]).report()


class Attending(nn.Module):
    def __init__(self, run=lambda layer, hidden: layer(hidden)):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(5, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 5)
        self.run = run

    def attend(self, hidden):
        mixed = self.mix(hidden)[:, None]
        return functional.scaled_dot_product_attention(mixed, mixed, mixed, is_causal=True)[:, 0]

    def forward(self, tokens, labels):
        logits = self.head(self.run(self.attend, self.embed(tokens)))
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def attending(model, labels, **options):
    inputs = {"tokens": labels.clamp(min=0), "labels": labels}
    return pipecompile.compile(model, 2, example_inputs=inputs, **{"hardware": "h100", **options})


def tokens_of(pipe):
    data = pipe.report_data()
    return pytest.approx(data["tokens_per_second_per_gpu"] * data["gpus"] * data["iteration_time"])


def test_the_models_flops_leave_out_every_recomputation_and_half_of_causal_attention():
    labels = torch.ones(5, 6, dtype=torch.long)
    forward = 5 * (2 * 6 * WIDTH * (WIDTH + 5) + 4 * WIDTH * (6 * 7 // 2))
    plain = attending(Attending(), labels, microbatches=2, recompute=True)
    assert plain.report_data()["model_flops"] == pytest.approx(3 * forward)
    assert tokens_of(plain) == 30 and "any padding counts" in plain.report()
    for use_reentrant in (False, True):
        model = Attending(partial(checkpoint, use_reentrant=use_reentrant))
        assert attending(model, labels, microbatches=2).report_data()["model_flops"] == pytest.approx(3 * forward)


def test_tokens_are_those_that_the_plans_times_are_for():
    labels = torch.ones(4, 12, dtype=torch.long)
    full = attending(Attending(), labels, microbatches=2)
    assert tokens_of(attending(Attending(), labels[:2, :5], plan=full.plan, hardware=None)) == 48
    labels[:, 6:] = -100
    padded = attending(Attending(), labels, microbatches=2)
    assert tokens_of(padded) == 24 and "padding does not count" in padded.report()


@pytest.mark.parametrize("depth", [8, 64, 1024])
def test_a_large_plan_is_one_screen_with_the_advice_first_and_the_notable_ranks_in_it(depth):
    small = chain([1, 1], hardware=Hardware.preset("h100"), recompute=True)._summary()
    fullest, busiest, advice = depth // 2, depth // 2 - 1, "Memory forces this plan. " * 8
    stages = [
        replace(small.stages[0], index=at, rank=at % depth, modules=("a.long.name" * 9,)) for at in range(4 * depth)
    ]
    ranks = [replace(small.ranks[0], rank=at, stages=tuple(range(at, 4 * depth, depth))) for at in range(depth)]
    large = replace(
        small,
        advice=(advice,),
        figures=replace(small.figures, fullest_rank=fullest),
        busiest_rank=busiest,
        stages=stages,
        ranks=ranks,
        shared_weights={f"weight{at}": list(range(depth)) for at in range(100)},
        eager_modules=tuple(f"layers.{at}.experts" for at in range(100)),
    )
    lines = Report(large, str).splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 100 and lines[0].startswith("Memory forces")
    in_table = [line.split()[0] for line in lines if re.match(r" *\d+ +\d+%", line)]
    assert {str(fullest), str(busiest)} <= set(in_table) and "export_report()" in lines[-1]
    assert large.as_json()["advice"] == (advice,)


def test_the_page_of_a_large_plan_charts_its_notable_ranks_and_has_the_whole_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(html_page, "MAX_CHARTED_RANKS", 4)
    pipe = chain([1, 1, 5, 1, 1], gpus=5, microbatches=2)
    pipe.export_report(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    charted = {0, 2, 4, pipe.report_data()["fullest_rank"]}
    assert f"{len(charted)} of 5 ranks" in page.text and "rank_2.py" in page.text and "Throughput" in page.text
    assert page.count("rect") == len(pipe.plan.timeline) * len(charted) / 5 and page.count("tr") == 3 * 6


def test_the_bottleneck_names_a_heavy_unit_a_slow_link_or_a_lone_microbatch():
    assert "The unit with 3.weight is more than a rank's share" in chain([1, 1, 1, 30]).report_data()["bottleneck"]
    assert "the link from stage 0 to stage 1" in chain([1, 1], hardware=Hardware(link_bandwidth=1)).report()
    assert "take turns" in chain([1, 1], microbatches=1).report()


def test_slow_collectives_and_idle_replicas_are_named():
    pipe = chain([1], gpus=16, replicas=16, microbatches=1, hardware=Hardware(link_bandwidth=1))
    assert pipe.report_data()["bottleneck"].startswith("the gradients' reduction and the update, at 99%")
    assert pipe.report_data()["idle_replicas"] == 8 and "only 8 of the 16 replicas" in pipe.report()


def test_bfloat16_on_a_gpu_without_it_is_named():
    assert "only for float16" in chain([1], gpus=1, hardware="v100", autocast=torch.bfloat16).report()


def test_offload_and_recompute_are_shown_and_copies_are_not_work():
    plain = chain([1] * 4, schedule="gpipe", hardware=Hardware(host_bandwidth=8000)).report_data()
    pipe = chain([1] * 4, schedule="gpipe", hardware=Hardware(host_bandwidth=8000), offload=True)
    first = pipe.report_data()["stages"][0]
    assert first["k"] == pytest.approx(2 * (2000 / 8000) / 6, rel=0.05) and first["offloaded_microbatches"] == 8
    assert pipe.report_data()["ranks"][0]["idle"] == pytest.approx(plain["ranks"][0]["idle"], abs=0.01)
    assert "8 of 8" in pipe.report()
    assert pipe.report_data()["host_memory"] == pipe.plan.host_memory[0] > 0
    assert "offloaded by rank 0" in pipe.report() and "on the host" in pipe.report()
    curves = memory_over_time(pipe.plan, simulated(pipe.plan), range(2))
    peaks = [max(level for _, level in curve) for curve in curves.values()]
    assert peaks == pytest.approx(pipe.plan.peak_memory)

    last = chain([1] * 4, recompute=True).report_data()["stages"][1]
    assert (last["recomputed_units"], last["recompute"]) == (2, pytest.approx(2, rel=1e-3))
    assert last["stored_bytes"] < last["activation_bytes"]


def test_runs_of_blocks_become_ranges():
    modules = ["embed", "h.3.mlp", "h.3.norm", "h.4", "h.5", "h.6.attention", "h.8", "other.9"]
    assert outline(modules) == ["embed", "h.3*-6*", "h.8", "other.9"]


def test_a_model_without_a_loss_is_reported_as_forward_only():
    report = pipecompile.compile(TiedLM(), 2, example_inputs=text()["tokens"], hardware="a100").report()
    assert "2 a100 ranks" in report and "forward pass alone" in report and "Activations" not in report


def test_the_page_has_every_task_and_all_code_and_needs_nothing_else(tmp_path):
    pipe = pipecompile.compile(TiedLM(), 2, microbatches=3, schedule="zero_bubble", hardware="h100")
    profile = pipe.profile(**text())
    pipe.export_report(tmp_path / "new" / "report.html")
    page = Page((tmp_path / "new" / "report.html").read_text())
    assert page.count("rect") == len(pipe.plan.timeline) + len(profile.timeline) and "Measured" in page.text
    parts = [part for stage in pipe.stages for part in stage.code.split("\n\n\n")[1:]]  # after the imports
    assert all(code in page.text for code in (*parts, *(rank.code for rank in pipe.ranks)))
    assert not page.count("script") and not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert "url(" not in page.text and "memory (measured)" in pipe.report()

    pipe.export_trace(tmp_path / "both.json")
    profile.export_trace(tmp_path / "measured.json")
    both, measured = (
        json.loads((tmp_path / name).read_text())["traceEvents"] for name in ("both.json", "measured.json")
    )
    assert [each["args"]["name"] for each in both if each["name"] == "process_name"] == ["predicted", "measured"]
    slices = [each for each in measured if each["ph"] == "X"]
    assert sorted(each["name"] for each in slices) == sorted(
        f"{e.kind}{e.stage}.{e.microbatch}" for e in profile.timeline
    )
    assert max(each["ts"] + each["dur"] for each in slices) == pytest.approx(profile.step_time * 1e6, abs=0.01)

    pipe.step(**text(2))  # fewer micro-batches: another plan, which has not been measured
    assert "easured" not in pipe.report()


def test_names_from_the_model_stay_text_in_a_terminal_and_in_html(tmp_path):
    names = ['</pre><script>alert(1)</script>" onclick="x', "\x1b[2J{{ 7 * 7 }}" + "long" * 40]
    model = Net(lambda net, x: net.layers[names[1]](net.layers[names[0]](x)).mean())
    model.layers = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in names})
    model.__class__ = type("<img src=x>", (Net,), {})
    pipe = pipecompile.compile(model, 2, example_inputs=rows(), hardware="h100")
    report = pipe.report()
    assert "\x1b" not in report and max(map(len, report.splitlines())) <= 100
    pipe.export_report(tmp_path / "report.html")
    for page in (Page((tmp_path / "report.html").read_text()), Page(report._repr_html_())):
        assert not page.count("script") + page.count("img") and not any("onclick" in each for _, each in page.tags)
        assert names[0] in page.text and "{{ 7 * 7 }}" in page.text and page.count("rect") == len(pipe.plan.timeline)
    assert pickle.loads(pickle.dumps(report)) == report == repr(report)


@pytest.mark.slow
def test_a_notebook_gets_a_large_schedule_as_few_shapes():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(16)))
    options = {"microbatches": 64, "schedule": "1f1b", "hardware": "h100", "loss_fn": lambda y, t: y.mean()}
    pipe = pipecompile.compile(model, 16, example_inputs=rows(64), example_target=torch.zeros(64), **options)
    page = Page(pipe.report()._repr_html_())
    bars = [attributes["d"].count("M") for tag, attributes in page.tags if tag == "path" and "class" not in attributes]
    assert sum(bars) == len(pipe.plan.timeline) == 2048 and len(page.tags) < 1500
