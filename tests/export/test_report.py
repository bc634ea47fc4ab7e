"""The report as text, as HTML and as a trace."""

import json
import pickle
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile import Hardware, LayerCost
from pipecompile.export.report.analysis import memory_over_time, simulated
from pipecompile.export.report.modules import outline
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


def test_the_bottleneck_names_a_heavy_unit_a_slow_link_or_a_lone_microbatch():
    assert "The unit with 3.weight is more than a rank's share" in chain([1, 1, 1, 30]).report_data()["bottleneck"]
    assert "the link from stage 0 to stage 1" in chain([1, 1], hardware=Hardware(link_bandwidth=1)).report()
    assert "take turns" in chain([1, 1], microbatches=1).report()


def test_offload_and_recompute_are_shown_and_copies_are_not_work():
    plain = chain([1] * 4, schedule="gpipe", hardware=Hardware(host_bandwidth=8000)).report_data()
    pipe = chain([1] * 4, schedule="gpipe", hardware=Hardware(host_bandwidth=8000), offload=True)
    first = pipe.report_data()["stages"][0]
    assert first["k"] == pytest.approx(2 * (2000 / 8000) / 6, rel=0.05) and first["offloaded_microbatches"] == 8
    assert pipe.report_data()["ranks"][0]["idle"] == pytest.approx(plain["ranks"][0]["idle"], abs=0.01)
    assert "8 of 8" in pipe.report()
    peaks = [max(level for _, level in curve) for curve in memory_over_time(pipe.plan, simulated(pipe.plan))]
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
