"""TRL's fused head is traced as plain operators, with the results of TRL's own function."""

import copy
import re

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from trl.kernels import ChunkedLogProbFunction
from trl.trainer import utils

import pipecompile
from pipecompile.capture.equivalents import trl
from pipecompile.capture.equivalents.table import using_equivalents
from pipecompile.compat.trl import CHOOSES_TRITON
from tests.support.eager import assert_same_tensors, gradients_of
from tests.support.heads import small_chunks  # noqa: F401

TOKENS, WIDTH, CLASSES = 12, 8, 40


def ids(classes=CLASSES):
    """With padding and repeats. Some rows lack their target, and the first has nothing at all."""
    chosen = torch.randint(-1, min(classes, 6), (TOKENS, 5), generator=torch.Generator().manual_seed(1))
    chosen[0] = -1
    return chosen


def results_and_gradients(function, leaves, targets, **options):
    given = {"temperature": 1.0, "chunk_size": 16, "softcap": None, "scale": 1.0, "outputs": trl.METRICS}
    given |= {"support_ids": None, "score_ids": None, "vocab_size": None} | options
    results = function(*leaves, targets, *given.values())
    loss = sum((result * torch.linspace(1, 2, result.numel()).view_as(result)).sum() for result in present(results))
    flags = [result.requires_grad for result in present(results)]
    return results, flags, torch.autograd.grad(loss, present(leaves))


def present(values):
    return [value for value in values if value is not None]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"outputs": ("log_probs",)},
        {"outputs": ("log_probs", "is_top1"), "bias": False},
        {"temperature": 0.6, "softcap": 2.0, "scale": 1.7, "vocab_size": 33},
        {"scale": 0.0},  # all classes tie
        {"score_ids": ids()},
        {"support_ids": ids(), "score_ids": ids().flip(1), "softcap": 5.0},
        {"support_ids": ids() * 9, "vocab_size": 33},
        {"autocast": True},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float64},
    ],
    ids="-".join,
)
def test_values_and_gradients_are_trls(options):
    options = dict(options)
    dtype, autocast = options.pop("dtype", torch.float32), options.pop("autocast", False)
    leaves = [torch.randn(shape, dtype=dtype) for shape in ((TOKENS, WIDTH), (CLASSES, WIDTH), CLASSES)]
    leaves[1][2], leaves[2][2:4] = leaves[1][3], 9  # two classes tie for the top
    leaves = [leaf.requires_grad_() for leaf in leaves]
    if not options.pop("bias", True):
        leaves[2] = None
    targets = torch.arange(TOKENS) % 6
    with torch.autocast("cpu", enabled=autocast):
        ours = results_and_gradients(trl.log_probs, leaves, targets, **options)
        theirs = results_and_gradients(ChunkedLogProbFunction.apply, leaves, targets, **options)
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-5, atol=1e-5)
    assert ours[1] == theirs[1]
    tolerance = 1e-2 if autocast or dtype is torch.bfloat16 else 1e-5
    assert_same_tensors(dict(enumerate(ours[2])), dict(enumerate(theirs[2])), tolerance)


def test_the_functions_are_replaced_only_while_tracing():
    before = ChunkedLogProbFunction.apply, getattr(utils, CHOOSES_TRITON)
    with using_equivalents():
        assert ChunkedLogProbFunction.apply is trl.log_probs
        assert getattr(utils, CHOOSES_TRITON) is trl.never_selects_tokens
    assert (ChunkedLogProbFunction.apply, getattr(utils, CHOOSES_TRITON)) == before


class AnotherSignature(ChunkedLogProbFunction):
    @staticmethod
    def forward(ctx, hidden, weight, bias, targets, *options, smoothing=0.1):
        return ChunkedLogProbFunction.forward(ctx, hidden, weight, bias, targets, *options)


class AnotherMeaning(ChunkedLogProbFunction):
    @staticmethod
    def backward(ctx, gradient, *others):
        return ChunkedLogProbFunction.backward(ctx, 2 * gradient, *others)


@pytest.mark.parametrize("changed", [AnotherSignature, AnotherMeaning])
def test_a_function_that_has_changed_stays(changed, monkeypatch):
    monkeypatch.setattr("trl.kernels.chunked_logprob.ChunkedLogProbFunction", changed)
    with using_equivalents():
        assert changed.apply is not trl.log_probs


def fused_llama(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=CLASSES, initializer_range=0.3, tie_word_embeddings=True, **sizes))
    reference = copy.deepcopy(model)
    for twin in (model, reference):
        utils.add_fused_lm_head(twin, outputs=("log_probs", *trl.METRICS), **options)
    return model, reference


def batch_of(rows, length, labelled=0.7):
    tokens = torch.randint(CLASSES, (rows, length))
    labels = tokens.masked_fill(torch.rand(rows, length) >= labelled, -100)
    return {"input_ids": tokens, "labels": labels, "fused_lm_head": True}


def assert_step_is_trls(pipe, reference, batch, loss_fn=None, tolerance=1e-4):
    fields = ["log_probs", *trl.METRICS] + (["score_log_probs"] if "score_ids" in batch else [])
    target = {} if loss_fn is None else {"target": None}
    result = pipe.step_with((), batch | target, outputs=fields)
    expected = reference(**batch)
    expected_loss = expected.loss if loss_fn is None else loss_fn(expected, None)
    expected_loss.backward()
    close = {"rtol": tolerance, "atol": tolerance, "check_device": False}
    torch.testing.assert_close(result.loss, expected_loss.detach(), **close)
    torch.testing.assert_close(dict(result.outputs), {name: expected[name].detach() for name in fields}, **close)
    assert_same_tensors(pipe.gradients(), gradients_of(reference), tolerance)


@pytest.mark.models
def test_one_trace_serves_all_lengths_and_labels():
    model, reference = fused_llama()
    pipe = pipecompile.compile(model, 2, microbatches=2)
    for rows, length, labelled in ((4, 9, 0.7), (6, 12, 0.2), (4, 7, 0.0), (4, 15, 1.0)):
        assert_step_is_trls(pipe, reference, batch_of(rows, length, labelled))
    assert pipe._compiler.traces == 1
    batch = batch_of(4, 9)
    torch.testing.assert_close(pipe(**batch).entropy, reference(**batch).entropy.detach(), check_device=False)


@pytest.mark.models
def test_shards_of_the_vocabulary_are_never_joined():
    model, reference = fused_llama(temperature=0.8)
    pipe = pipecompile.compile(model, 3, microbatches=2, split_layers={"lm_head": 3})
    assert_step_is_trls(pipe, reference, batch_of(4, 9))
    code = "".join(stage.code for stage in pipe.stages)
    assert not re.search(rf", {CLASSES}\]", code)


@pytest.mark.slow
@pytest.mark.models
@pytest.mark.usefixtures("small_chunks")
def test_in_chunks_the_metrics_come_with_the_losses():
    model, reference = fused_llama(temperature=0.8)
    pipe = pipecompile.compile(model, 2, microbatches=2, split_layers=False)
    assert_step_is_trls(pipe, reference, batch_of(4, 9))
    code = "".join(stage.code for stage in pipe.stages)
    assert "log_softmax" not in code and code.count("pipecompile.head_loss") == 1


@pytest.mark.slow
@pytest.mark.models
@pytest.mark.parametrize("split_layers", [False, {"lm_head": 2}], ids=["whole", "sharded"])
@pytest.mark.parametrize("has_support", [False, True])
def test_a_loss_on_the_entropy_and_the_scores(split_layers, has_support):
    def loss_fn(output, _):
        return output.loss - 0.1 * output.entropy.mean() + 0.1 * output.score_log_probs.mean()

    model, reference = fused_llama()
    pipe = pipecompile.compile(model, 2, microbatches=2, loss_fn=loss_fn, split_layers=split_layers)
    batch = batch_of(4, 9) | {"score_ids": torch.randint(-1, CLASSES, (4, 9, 3))}
    if has_support:
        batch["support_ids"] = torch.cat([batch["input_ids"][..., None], batch["score_ids"]], 2)
    assert_step_is_trls(pipe, reference, batch, loss_fn)


@pytest.mark.slow
@pytest.mark.processes
def test_on_worker_processes():
    model, reference = fused_llama()
    with pipecompile.compile(model, 2, microbatches=2, device="cpu") as pipe:
        assert_step_is_trls(pipe, reference, batch_of(4, 9))
