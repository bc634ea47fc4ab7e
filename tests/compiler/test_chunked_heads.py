"""Pipelines whose heads run in chunks of tokens. tests/passes/optimize has the pass."""

import sys

import pytest
import torch
import torch.nn.functional as F

import pipecompile
from pipecompile import RankError
from pipecompile.passes import chunk_heads
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.heads import LM, QUICK, VOCAB, one_stage_per_unit, small_chunks, text  # noqa: F401
from tests.support.in_place import assert_as_eager
from tests.support.inductor import graphs, hidden  # noqa: F401
from tests.support.onnx_chain import largest_error
from tests.support.sweeps import sweep
from tests.support.zoo import ZOO

pytestmark = pytest.mark.usefixtures("small_chunks")
WHOLE = QUICK | {"split_layers": False}


def calls_in(pipe):
    """How often the forward operator is called, and how often the backward one."""
    code = "".join(stage.code for stage in pipe.stages)
    assert "log_softmax" not in code
    return code.count("pipecompile.head_loss("), code.count("pipecompile.head_loss_backward(")


class WithLoss(LM):
    def __init__(self, loss, **options):
        super().__init__(**options)
        self.loss = loss

    def forward(self, ids, labels):
        return self.loss(self.head, self.blocks(self.embed(ids)).tanh(), labels)


def per_row(head, hidden, labels):
    return F.cross_entropy(head(hidden).flatten(0, 1), labels.flatten(), reduction="none").view_as(labels).sum(1)


def coupled(head, hidden, labels):
    return per_row(head, hidden, labels).softmax(0).square().sum()


def selected(head, hidden, labels):
    return F.cross_entropy(head(hidden[labels >= 0]), labels[labels >= 0])


@pytest.mark.models
@pytest.mark.parametrize("options", sweep([{"recompute": True}, {"offload": True}, {}], quick=1), ids="".join)
def test_a_head_alone_in_its_stage_adds_its_gradient_once(options):
    pipe, reference = one_stage_per_unit(LM(), 2, text(), split_layers=False, **options)
    for rows in (6, 4):
        assert_step_matches(pipe, reference, **text(rows, rows + 3))
    assert calls_in(pipe) == (0, 1)
    assert pipe.report_data()["stages"][-1]["modules"] == ("head",)


@pytest.mark.slow
def test_another_term_of_the_loss_comes_from_an_earlier_stage():
    class Penalized(LM):
        def forward(self, ids, labels):
            embedded = self.embed(ids)
            penalty = embedded.square().mean()
            return penalty + F.cross_entropy(
                self.head(self.blocks(embedded))[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
            )

    pipe, reference = one_stage_per_unit(Penalized(), 2, text(), split_layers=False)
    assert_step_matches(pipe, reference, **text())
    assert calls_in(pipe) == (0, 1)


def test_a_coupled_loss_makes_the_logits_again():
    pipe, reference = compile_with_reference(WithLoss(coupled), 2, **WHOLE | {"schedule": "gpipe"})
    assert_step_matches(pipe, reference, **text())
    assert calls_in(pipe) == (1, 1)


@pytest.mark.models
def test_a_micro_batch_without_labels():
    pipe, reference = compile_with_reference(WithLoss(selected), 2, **WHOLE)
    batch = text()
    batch["labels"][2:4] = -100
    assert_step_matches(pipe, reference, **batch)
    assert calls_in(pipe) == (0, 1)


def test_logits_that_are_asked_for_and_a_step_that_fails():
    pipe, reference = compile_with_reference(LM(), 2, **WHOLE)
    with pytest.raises(RankError, match="out of bounds"):
        pipe.step(**text() | {"labels": torch.full((6, 7), VOCAB)})
    assert_step_matches(pipe, reference, **(batch := text()))
    logits = pipe.step_with((), batch, outputs=["logits"]).outputs["logits"]
    torch.testing.assert_close(logits, reference(**batch)["logits"].detach())


def test_in_place_with_a_loss_that_is_read_first_or_dropped():
    def script(model):
        model(**text())["loss"].backward()
        dropped, loss = model(**text())["loss"].item(), model(**text())["loss"]
        value = loss.item()
        (3 * loss).backward()
        return dropped, value

    assert_as_eager(script, LM, split_layers=False)


@pytest.mark.slow
def test_a_plan_that_was_made_without_chunks_keeps_its_cuts(monkeypatch):
    model, batch = LM(tied=False), text()
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[chunk_heads.__module__], "LEAST_LOGITS", 2**26)
        earlier, reference = one_stage_per_unit(model, 2, batch, split_layers=False)
        expected = [stage.parameter_names for stage in earlier.stages]
    earlier.close()
    pipe = pipecompile.compile(model, 2, plan=earlier.plan)
    assert_step_matches(pipe, reference, **batch)
    assert ([stage.parameter_names for stage in pipe.stages], calls_in(pipe)) == (expected, (0, 1))


def test_under_a_barrier_the_plan_holds_no_logits():
    batch, logits = {name: torch.randint(4096, (8, 64)) for name in ("ids", "labels")}, 8 * 64 * 4096 * 4
    options = {"example_inputs": batch, "optimizer_bytes": 0, "microbatches": 8, "schedule": "gpipe"}
    pipe = pipecompile.compile(WithLoss(coupled, vocab=4096), 2, **WHOLE | options)
    measured, planned = pipe.profile(**batch).peak_memory[1], pipe.plan.peak_memory[1]
    assert measured <= planned - pipe.plan.hardware[1].reserved(1) < logits / 8


@pytest.mark.slow
def test_under_a_barrier_shards_are_recomputed_if_memory_is_short():
    batch, logits = {name: torch.randint(4096, (8, 64)) for name in ("ids", "labels")}, 8 * 64 * 4096 * 4
    options = {"optimizer_bytes": 0, "microbatches": 8, "schedule": "gpipe", "memory_limit": logits / 3}
    pipe = pipecompile.compile(WithLoss(coupled, vocab=4096), 2, split_layers={"head": 4}, **options)
    assert max(pipe.profile(**batch).peak_memory) < logits / 3


@pytest.mark.slow
def test_the_operators_are_timed():
    pipe = pipecompile.compile(WithLoss(coupled), 2, example_inputs=text(), microbatches=2, split_layers=False)
    assert pipe.report_data()["cost_sources"]["timed here"] > 0.9


STOCK_MODELS = {
    "llama": {"num_hidden_layers": 1},
    "gemma2": {"num_hidden_layers": 1},
    "gpt2": {"n_layer": 1},
    "t5": {"num_layers": 1},
    "bert": {"num_hidden_layers": 1},
}


@pytest.mark.slow
@pytest.mark.models
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("name", STOCK_MODELS)
def test_stock_models_match_eager(name, autocast):
    model, inputs = ZOO[name](**STOCK_MODELS[name])
    pipe, reference = compile_with_reference(model, 2, autocast=autocast, **WHOLE)
    with torch.autocast("cpu", enabled=autocast is not None):
        assert_step_matches(pipe, reference, tolerance=3e-2 if autocast else 1e-4, **inputs)
    assert calls_in(pipe) == (0, 1)


@pytest.mark.slow
def test_inductor_compiles_the_blocks_around_it(graphs):  # noqa: F811
    model, inputs = ZOO["llama"](num_hidden_layers=1)
    pipe, reference = compile_with_reference(model, 2, backend="inductor", **WHOLE)
    assert_step_matches(pipe, reference, **inputs)
    assert graphs and "head_loss" not in hidden(graphs) and calls_in(pipe) == (0, 1)


@pytest.mark.slow
def test_onnx_has_the_plain_operators(tmp_path):
    pipe, reference = compile_with_reference(LM(), 2, **WHOLE)
    assert_step_matches(pipe, reference, **(batch := text()))
    pipe.export_onnx(tmp_path)
    assert largest_error(tmp_path, reference, batch) < 1e-4


@pytest.mark.slow
@pytest.mark.processes
def test_on_worker_processes():
    pipe, reference = compile_with_reference(LM(), 2, device="cpu", **WHOLE)
    with pipe:
        assert_step_matches(pipe, reference, **text())
        assert calls_in(pipe) == (0, 1)
