"""The options of a step: inputs and their axes, scaling, outputs and precision."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import pipecompile
from tests.support.eager import (
    assert_same_tensors,
    assert_step_matches,
    check,
    compile_with_reference,
    gradients_of,
    left_in_model,
)
from tests.support.models import WIDTH, Net, TiedLM, mlp, rows, text
from tests.support.sweeps import sweep


def test_step_with_scales_the_gradients_and_gathers_outputs():
    pipe, reference = compile_with_reference(TiedLM(), 3, microbatches=4)
    for scale in (0.25, 3):
        result, expected = (
            pipe.step_with(kwargs=(batch := text(7)), scale=scale, outputs=["logits"]),
            reference(**batch),
        )
        (scale * expected["loss"]).backward()
        torch.testing.assert_close({"loss": result.loss, **result.outputs}, expected)
    assert_same_tensors(pipe.gradients(), gradients_of(reference))
    assert pipe._compiler.traces == 1


def test_an_output_that_mixes_rows_does_not_keep_the_batch_whole():
    def body(net, x):
        y = net.chain(x)
        return y.square().mean(), {"best": y.argmax(0), "spread": y.std(), "share": (y > 0).float().mean()}

    pipe, reference = compile_with_reference(Net(body), 2, microbatches=3, loss_fn=lambda output, _: output[0])
    result = pipe.step_with((x := rows(),), {"target": None}, outputs=[1])
    torch.testing.assert_close(result.outputs[1], reference(x)[1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"outputs": ["logit"]}, ValueError, "names 'logit'.*only 'loss', 'logits'"),
        ({"scale": float("nan")}, ValueError, "finite"),
        ({"scale": "2"}, TypeError, "finite number"),
        ({"args": torch.ones(3)}, TypeError, "a tuple of arguments"),
    ],
)
def test_bad_options_of_step_with(options, error, message):
    with pytest.raises(error, match=message):
        pipecompile.compile(TiedLM(), 2).step_with(kwargs=text(), **options)


AXES = {
    "positions": (
        lambda net, x, places: (net.chain(x) * places.sum(0)[..., None]).mean(),
        lambda b, s: torch.randint(9, (3, b, s)),
        1,
    ),
    "a square mask": (
        lambda net, x, places: (places @ net.chain(x)).square().mean(),
        lambda b, s: torch.ones(s, s).tril(),
        None,
    ),
}


@pytest.mark.parametrize("is_given", sweep([False, True], quick=1))
@pytest.mark.parametrize("name", AXES)
def test_inputs_whose_rows_are_elsewhere_or_nowhere(name, is_given):
    body, extra, axis = AXES[name]
    pipe, reference = compile_with_reference(
        Net(body), 3, microbatches=3, batch_axes={"places": axis} if is_given else None
    )
    for count, length in ((5, 5), (3, 4), (7, 6)):
        assert_step_matches(pipe, reference, rows(count, length), places=extra(count, length))
    assert pipe._compiler.traces == 1


def test_lengths_may_come_first():
    model = Net(lambda net, x, y: F.mse_loss(net.chain(x).cumsum(0)[-1].tanh(), y))
    assert check(model, rows(5, 7), rows(7)).plan.microbatches == 3


@pytest.mark.parametrize(
    ("options", "batch", "error", "message"),
    [
        ({}, {"labels": torch.zeros(4, 5, dtype=torch.long)}, ValueError, "'tokens' has 6 and 'labels' has 4"),
        ({"batch_axes": {"tokens": 0, "labels": 1}}, {}, ValueError, "disagree in their rows"),
        ({"batch_axes": {"tokens": 2}}, {}, ValueError, "axis 2, but it has 2 axes"),
        ({"batch_axes": {"token": 0}}, {}, ValueError, "forward takes tokens, labels"),
        ({"batch_axes": {"tokens": "0"}}, {}, TypeError, "an axis or None"),
        ({"autocast": "bf16"}, {}, ValueError, "torch.bfloat16"),
    ],
)
def test_bad_axes_and_rows(options, batch, error, message):
    with pytest.raises(error, match=message):
        pipecompile.compile(TiedLM(), 2, **options).step(**text() | batch)


def test_a_batch_encoding_as_keywords_and_as_one_argument():
    model = Net(lambda net, encoding: net.chain(encoding.x).square().mean())
    pipe, reference = compile_with_reference(model, 2, microbatches=2)
    for count in (4, 6):
        assert_step_matches(pipe, reference, transformers.BatchEncoding({"x": rows(count)}, n_sequences=count))
    assert pipe._compiler.traces == 1
    check(TiedLM(), **transformers.BatchEncoding(text()))


@pytest.mark.parametrize("dtype", sweep([torch.float16, torch.bfloat16], quick=1))
def test_the_autocast_option(dtype):
    pipe, reference = compile_with_reference(TiedLM(), 3, microbatches=3, autocast=dtype)
    for _ in range(2):
        loss = pipe.step(**(batch := text()))
        with torch.autocast("cpu", dtype):
            expected = reference(**batch)["loss"]
        expected.backward()
        torch.testing.assert_close(loss, expected.detach(), rtol=1e-2, atol=0)
        assert_same_tensors(pipe.gradients(), gradients_of(reference), 3e-2)
    assert pipe(batch["tokens"])["logits"].dtype == dtype


def test_bfloat16_weights():
    assert_step_matches(*compile_with_reference(mlp().bfloat16(), 3, microbatches=3), rows().bfloat16(), tolerance=3e-2)


def test_loss_scaling_keeps_gradients_that_float16_would_lose():
    pipe, reference = compile_with_reference(
        Net(lambda net, x: 1e-6 * net.chain(x).float().mean()), 2, autocast=torch.float16
    )
    assert_step_matches(pipe, reference, rows(), tolerance=5e-2)


def test_an_overflow_on_one_rank_skips_the_update_on_all(monkeypatch):
    monkeypatch.setattr("pipecompile.driver.loss_scale.STEPS_BEFORE_GROWTH", 2)
    model = Net(lambda net, x, gain: net.d(net.a(x * gain) / gain).float().square().mean())
    nn.init.eye_(model.d.weight)
    pipe = pipecompile.compile(model, 2, split_at=["d"], microbatches=1, autocast=torch.float16)
    optimizer, scale = pipe.optimizer(torch.optim.Adam(model.parameters())), pipe.loss_scale

    def update(x):
        pipe.step(x, torch.tensor(1.0))
        finite = {name: bool(gradient.isfinite().all()) for name, gradient in pipe.gradients().items()}
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        return finite

    with torch.no_grad():
        model.a.weight.zero_()
    finite = update(torch.full((4, WIDTH), 6e4))
    assert finite["d.weight"] and not finite["a.weight"] and pipe.loss_scale == scale / 2
    torch.testing.assert_close(pipe.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert all(all(update(rows()).values()) for _ in range(2)) and pipe.loss_scale == scale
    assert not torch.equal(pipe.state_dict()["d.bias"], left_in_model(model.d.bias))


def test_an_overflow_in_a_parameter_that_no_optimizer_holds_stops_nothing():
    model = Net(lambda net, x: net.d(net.a(x)).float().square().mean())
    nn.init.zeros_(model.a.weight)
    pipe = pipecompile.compile(model, 2, microbatches=1, autocast=torch.float16)
    optimizer = pipe.optimizer(torch.optim.SGD(model.d.parameters(), 0.1))
    pipe.step(torch.full((4, WIDTH), 6e4))
    optimizer.step()
    assert not pipe.gradients()["a.weight"].isfinite().all() and not pipe.state_dict()["d.bias"].equal(
        left_in_model(model.d.bias)
    )


def test_an_output_may_combine_a_count_of_the_inputs_with_the_rows():
    def body(net, x, mask):
        y = net.chain(x)
        return {"loss": y.square().mean(), "wrong": mask.sum() - (y > 0).sum()}

    pipe, reference = compile_with_reference(Net(body), 2, microbatches=3)
    batch = rows(), rows() > 0
    assert pipe.step_with(batch, outputs=["wrong"]).outputs["wrong"] == reference(*batch)["wrong"]
