"""Code that depends on values: assertions, masks from the inputs, and modules that run eagerly."""

import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pipecompile
from pipecompile import CaptureError, PipeCompileWarning, RankError
from tests.support.custom_gradients import experts
from tests.support.eager import assert_same_tensors, assert_step_matches, check, compile_with_reference, gradients_of
from tests.support.eager_modules import gets_whole_batch
from tests.support.models import WIDTH, Net, around, halve, rows
from tests.support.sweeps import cases
from tests.support.zoo import ZOO


def inside(body, **extras):
    """`body` is the forward pass of a submodule with four layers of its own."""
    return around(lambda net, h: net.inner(h), inner=Net(body, **extras))


def eager_modules(pipe):
    return sorted({call.module for call in pipe._inspected().staged.trace.joint.eager.values()})


def in_place(net, h):
    h.mul_(net.a.bias[0].item())
    return h


def with_buffer(net, h):
    net.calls += 1
    return h * net.calls * net.a.bias[0].item()


def is_parameter(net):
    return isinstance(net.b.bias, nn.Parameter)


def packed(net, h):
    lengths = (h[:, :, 0] > 0).sum(1).clamp(min=1)
    sequences = nn.utils.rnn.pack_padded_sequence(h, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(net.gru(sequences)[0], batch_first=True, total_length=h.shape[1])[0]


class Threshold(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.save_for_backward(limit)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].item(), None


EXACT = {
    "a loop over experts": experts,
    "item of a parameter": lambda net, h: net.b(h) * net.a.bias[0].item(),
    "nonzero": lambda net, h: h.index_put(tuple((h > 0).nonzero().T), h[h > 0].sin()),
    "a parameter's kind": lambda net, h: h * net.a.bias[0].item() * (net.b.bias.requires_grad + is_parameter(net)),
    "numpy": lambda net, h: h * torch.from_numpy(np.sin(h.detach().cpu().numpy())).to(h.device),
    "a written argument": in_place,
    "a buffer": with_buffer,
    "a packed sequence": packed,
    "a value read in the backward pass": lambda net, h: Threshold.apply(h, net.a.bias[0].detach()),
    "a loop over rows": lambda net, h: torch.stack([net.a(row).cumsum(0) for row in h]),
    "under checkpoint": lambda net, h: checkpoint(experts, net, h, use_reentrant=False),
}


@pytest.mark.parametrize("name", cases(EXACT, ["a loop over experts", "a buffer", "a value read in the backward pass"]))
def test_a_module_that_cannot_be_traced_runs_eagerly_among_compiled_ones(name):
    model = inside(EXACT[name], calls=torch.ones(()), gru=nn.GRU(WIDTH, WIDTH, batch_first=True))
    pipe, reference = compile_with_reference(model, 3, microbatches=3)
    for shape in ((7, 5), (4, 6)):
        assert_step_matches(pipe, reference, rows(*shape))
    assert eager_modules(pipe) == ["inner"] and pipe._compiler.traces == 1
    torch.testing.assert_close(pipe.state_dict(), reference.state_dict())
    torch.testing.assert_close(pipe(x := rows(5, 4)), reference(x))


@pytest.mark.slow
def test_a_branch_that_goes_both_ways_leaves_the_other_without_a_gradient():
    model = Net(
        lambda net, x: net.d(net.inner(x + net.a(x) / 99)).square().mean(),
        inner=Net(lambda net, h: net.a(h) if h.mean() > 0 else net.b(h)),
    )
    pipe, reference = compile_with_reference(model, 2, microbatches=3, recompute=True, offload=True)
    with pytest.warns(PipeCompileWarning, match=r"inner, which runs .*test_eager_modules.py:\d+.*exact") as caught:
        for shift in (5, -5):
            assert_step_matches(pipe, reference, rows() + shift)
            pipe.zero_grad()
            reference.zero_grad()
    assert len(caught) == 1


@pytest.mark.parametrize(
    "body",
    [lambda net, h: h / h.max().item(), pytest.param(lambda net, h: h * h[h > 0].mean(), marks=pytest.mark.slow)],
)
def test_by_default_a_module_that_mixes_rows_sees_the_whole_batch(body):
    with pytest.warns(PipeCompileWarning, match="may mix the rows.*exact, but"):
        assert_step_matches(*compile_with_reference(inside(body), 3), rows())


def test_a_result_whose_shape_depends_on_values_takes_the_enclosing_module_along():
    model = inside(lambda net, h: h.masked_scatter(h > 0, net.select(h).sin()), select=Net(lambda net, h: h[h > 0]))
    assert eager_modules(check(model, rows())) == ["inner"]


def test_an_attribute_that_the_module_sets_reaches_its_caller():
    def inner(net, h):
        net.extra = experts(net, h).square()
        return h

    model = Net(lambda net, x: net.d(net.inner(net.a(x))).mean() + net.inner.extra.mean(), inner=Net(inner, extra=None))
    check(model, rows())


DRAWS = {
    "python": (lambda net: random.random(), random.seed),
    "numpy": (lambda net: np.random.rand(), np.random.seed),
    "own generator": (lambda net: net.generator.random(), np.random.seed),
    "layer drop": (lambda net: torch.rand([]).item(), torch.manual_seed),
}


@pytest.mark.parametrize("name", cases(DRAWS, ["python"]))
def test_randomness_in_python_is_never_frozen_and_is_one_draw_for_the_batch(name):
    draw, seed = DRAWS[name]
    inner = Net(lambda net, h: h * (1 + draw(net)), generator=np.random.default_rng(0))
    pipe = pipecompile.compile(Net(lambda net, x: net.inner(net.chain(x)), inner=inner), 2, microbatches=3)
    x, outputs = rows(1).expand(6, -1), []
    for number in (1, 2, 1):
        seed(number)
        outputs.append(pipe(x))
    assert torch.equal(outputs[0], outputs[2]) and not torch.equal(outputs[0], outputs[1])
    assert not torch.equal(pipe(x), outputs[2])
    torch.testing.assert_close(outputs[0], outputs[0][:1].expand(6, -1))


def test_dropout_in_an_eager_module_differs_between_microbatches_and_is_replayed():
    inner = Net(lambda net, h: F.dropout(h, 0.5, net.training) * net.a.bias[0].item())
    model = Net(lambda net, x: {"loss": (y := net.inner(x @ net.a.weight)).square().sum(), "y": y}, inner=inner)
    pipe = pipecompile.compile(model, 2, microbatches=4)
    result = pipe.step_with((rows(1).repeat(4, 4, 1),), outputs=["y"])
    assert not torch.equal(result.outputs["y"][0], result.outputs["y"][1])
    torch.testing.assert_close((pipe.gradients()["a.weight"] * model.a.weight).sum() / 2, result.loss)


def count(net, h):
    net.calls += 1
    return h * net.calls


def remember(net, h):
    last, net.last = getattr(net, "last", 0), h.detach().mean() * h.max().item()
    return h + last


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (count, "changes model.inner.calls.*carries Python state"),
        (remember, "carries Python state"),
        (lambda net, h: h[h[:, 0] > h[:, 0].median()], "shape of its result depends on values"),
        (lambda net, h: h @ h, r"RuntimeError at .*test_eager_modules.py:\d+"),
    ],
)
def test_what_cannot_run_eagerly_either(body, message):
    with pytest.raises(CaptureError, match=message):
        pipecompile.compile(model := inside(body, calls=0), 2, example_inputs=rows())
    assert model.inner.calls == 0 and "forward" not in vars(model.inner)


def test_a_larger_module_says_why_it_runs_eagerly_in_place_of_a_small_one():
    class Caching(nn.Linear):
        def forward(self, h, cache):
            cache.append(h)
            return h * self.bias[0].item()

    pipe = check(inside(lambda net, h: net.small(h, []), small=Caching(1, 1)), rows())
    assert eager_modules(pipe) == ["inner"]
    (call,) = pipe._inspected().staged.trace.joint.eager.values()
    assert "inner.small cannot run eagerly by itself, as it changes an object" in call.cause


def test_a_closure_that_cannot_be_copied_to_a_worker_is_refused():
    lock = threading.Lock()
    model = inside(lambda net, h: in_place(net, h.clone()) * (1 + lock.locked()))
    with pytest.raises(CaptureError, match=r"inner runs eagerly.*cannot be copied to a worker.*lock"):
        pipecompile.compile(model, 2).step(rows())


class Untraceable(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.gain = layer, nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, *args, **kwargs):
        return self.layer(*args, **kwargs) * self.gain.item()


@pytest.mark.slow
def test_a_librarys_hooks_inside_an_eager_module():
    """transformers collects hidden states in a global, with hooks that stay on the layers."""
    model, inputs = ZOO["llama"](num_hidden_layers=2, use_cache=False)
    model.model.layers[1] = Untraceable(model.model.layers[1])
    model(**inputs, output_hidden_states=True)
    pipe, reference = compile_with_reference(model, 2)
    assert_step_matches(pipe, reference, **inputs)
    assert eager_modules(pipe) == ["model.layers.1"]
    expected = reference(**inputs, output_hidden_states=True).hidden_states
    torch.testing.assert_close(pipe(**inputs, output_hidden_states=True).hidden_states, expected)


def test_a_weight_that_an_eager_module_reaches_through_a_closure_is_refused():
    model = inside(lambda net, h: model.a(h) * h.max().item())
    with pytest.raises(CaptureError, match="through a closure"):
        pipecompile.compile(model, 2, example_inputs=rows())


@pytest.mark.slow
def test_a_module_that_is_too_large_to_balance():
    def scale_layers(net, h):
        for layer in net.layers:
            h = h + random.random() * layer(h.repeat(1, 256))[:, :WIDTH]
        return h

    model = inside(scale_layers, layers=nn.ModuleList(nn.Linear(2048, 2048) for _ in range(3)))
    with pytest.raises(CaptureError, match=r"changes random.*inner would have to run eagerly.*100%"):
        pipecompile.compile(model, 2, example_inputs=rows())


def test_a_result_of_another_shape_than_was_probed_is_an_error():
    pipe = pipecompile.compile(inside(lambda net, h: h if h.max() < 99 else h[:, :1]), 2, microbatches=1)
    pipe.step(rows())
    pipe.load_state_dict({"b.bias": torch.full([WIDTH], 999.0)}, strict=False)
    with pytest.raises(RankError, match=r"inner, which runs eagerly, returned .*\[7, 1\]"):
        pipe.step(rows())


SCALE = 1.0


@pytest.mark.processes
@pytest.mark.slow
def test_workers_follow_the_globals_that_an_eager_module_reads_and_learn_custom_operators(monkeypatch):
    @torch.library.custom_op("tests::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    triple.register_fake(torch.empty_like)
    triple.register_autograd(lambda ctx, gradient: 3 * gradient)
    model = around(
        lambda net, h: net.inner(h) * triple(halve(net.a.bias)), inner=Net(lambda net, h: experts(net, h) * SCALE)
    )
    pipe, reference = compile_with_reference(model, 2, microbatches=1, device="cpu")
    with pipe:
        for scale in (2.0, 3.0):
            monkeypatch.setitem(globals(), "SCALE", scale)
            assert_step_matches(pipe, reference, rows())


def refuse_nan(net, h):
    if h.isnan().any():
        raise ValueError(f"activations up to {h.max().item()}")
    assert (h < 1e6).all(), "too large"
    return h


def test_a_branch_that_only_raises_is_checked_when_the_step_runs():
    pipe = check(around(refuse_nan), rows())
    assert eager_modules(pipe) == []
    with pytest.raises(RankError, match=r"ValueError at .*test_eager_modules.py:\d+: activations"):
        pipe.step(rows().index_fill(0, torch.tensor([6]), torch.nan))


SELECTING = {
    "cross-entropy": lambda y, t: F.cross_entropy(y[t >= 0], t[t >= 0]),
    "a mean": lambda y, t: y[t >= 0].square().mean(),
    "masked_select": lambda y, t: F.mse_loss(y[..., 0].masked_select(mask := t >= 0), t.masked_select(mask).float()),
    "flattened": lambda y, t: y.flatten(0, 1)[t.flatten() >= 0].sum(1).abs().mean(),
    "connectionist": lambda y, t: F.ctc_loss(
        y.repeat(1, 3, 1).log_softmax(2).transpose(0, 1), t[t > 0], (t > -999).sum(1) * 3, (t > 0).sum(1)
    ),
}


@pytest.mark.parametrize("name", cases(SELECTING, ["cross-entropy"]))
def test_a_mask_from_the_inputs_selects_exactly_and_costs_no_trace(name):
    pipe, reference = compile_with_reference(Net(Net.chain), 3, microbatches=4, loss_fn=SELECTING[name])
    for count in (7, 5, 9):
        target = torch.randint(-3, WIDTH, (count, 4)).index_fill(0, torch.tensor([0, 1, 2]), -1)
        assert_step_matches(pipe, reference, rows(count, 4), target=target, loss_fn=SELECTING[name])
    assert pipe._compiler.traces == 1


def test_selected_rows_may_cross_cuts():
    check(Net(lambda net, x, keep: net.chain(x[keep]).square().mean()), rows(7, 3), torch.rand(7, 3) < 0.4, gpus=4)


@pytest.mark.slow
def test_dropout_under_the_models_own_checkpoint_repeats_its_masks():
    def build(wrap):
        torch.manual_seed(0)
        return around(lambda net, h: wrap(lambda x: F.dropout(net.a(x)).sin(), h))

    results = []
    for reentrant in (None, False, True):
        model = build(lambda f, h, r=reentrant: f(h) if r is None else checkpoint(f, h, use_reentrant=r))
        pipe = pipecompile.compile(model, 2, microbatches=2)
        pipe.step(rows())
        results.append(pipe.gradients())
    for result in results[1:]:
        assert_same_tensors(result, results[0])


def in_mixed_precision(model, x, device):
    """One step of the pipeline and of the eager model on the same device, both under autocast."""
    pipe, reference = compile_with_reference(model, 2, microbatches=3, autocast=torch.bfloat16)
    pipe.step(x)
    with torch.autocast(device, torch.bfloat16):
        loss = reference.to(device)(x.to(device))
    loss.backward()
    assert_same_tensors(pipe.gradients(), gradients_of(reference), 3e-2)
    return pipe


@pytest.mark.parametrize(
    "last",
    [
        torch.tanh,
        pytest.param(torch.exp, marks=pytest.mark.slow),
        pytest.param(lambda h: h.softmax(-1), marks=pytest.mark.slow),
    ],
    ids=["tanh", "exp", "softmax"],
)
def test_a_module_is_probed_under_the_autocast_of_its_device(last, device):
    """CUDA's autocast gives float32 for exp and softmax, and the CPU's does not."""
    model = inside(lambda net, h: last(net.b(h) * net.a.bias[0].item()))
    assert eager_modules(in_mixed_precision(model, rows(7, 5), device)) == ["inner"]


@pytest.mark.slow
def test_autocast_does_not_hide_rows_that_mix_slightly():
    model = inside(lambda net, h: net.b(h).float() * net.a.bias[0].item() + h.float().mean(0) / 1000)
    with pytest.warns(PipeCompileWarning, match="may mix the rows"):
        assert gets_whole_batch(pipecompile.compile(model, 2, autocast=torch.bfloat16, example_inputs=rows()))


@pytest.mark.cuda_trace
def test_a_module_that_takes_only_cuda_tensors():
    def kernel(net, h):
        if not (h.is_cuda and net.b.weight.is_cuda):
            raise ValueError("this kernel has no version for the CPU")
        return net.b(h) * net.a.bias[0].item()

    pipe, reference = compile_with_reference(inside(kernel), 2, microbatches=3)
    assert_step_matches(pipe, reference.cuda(), rows().cuda())


def test_a_result_that_a_module_leaves_on_the_cpu():
    inner = Net(lambda net, h: torch.from_numpy(np.sin(h.detach().cpu().numpy())))
    check(around(lambda net, h: h * net.inner(h).to(h.device), inner=inner), rows())


def test_a_probe_whose_shorter_operands_put_an_index_out_of_range_does_no_harm():
    inner = Net(lambda net, h, order: h[:, order[0]] * net.a.bias[0].item())
    model = Net(lambda net, x, order: net.b(net.inner(net.a(x), order)).square().mean(), inner=inner)
    check(model, rows(7, 5), torch.arange(5).flip(0).repeat(7, 1), gpus=2)
