"""Mixed precision within a step: the weights' casts, and the dtype in which gradients add up."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile.ir.plan import Cut
from pipecompile.ops import operators
from tests.support.eager import assert_same_tensors, assert_step_matches, eager_step, gradients_of
from tests.support.models import WIDTH, Net, TiedLM, around, mlp, rows, text
from tests.support.sweeps import sweep
from tests.support.zoo import ZOO

BF16 = torch.bfloat16


def saved_without_rows(pipe):
    """The shapes of the saved matrices that do not grow with the batch."""
    nodes = (node for stage in pipe.stages for node in stage.module.graph.nodes)
    types = (node.args[2].meta["info"].type for node in nodes if node.target in ("save", "checkpoint"))
    return [each.shape for each in types if len(each.shape) > 1 and not each.numel.free_symbols]


def ranks_of(pipe):
    return pipe._session.cluster.ranks


@pytest.mark.parametrize("name", sweep(["gpt2", "llama", "bert", "vit"], quick=1))
def test_under_autocast_no_micro_batch_saves_a_weight_and_products_add_in_place(name):
    model, inputs = ZOO[name](num_hidden_layers=1)
    pipe = pipecompile.compile(model, 2, example_inputs=inputs, microbatches=2, autocast=BF16)
    assert saved_without_rows(pipe) == []
    functions = [function for stage in pipe.stages for function in stage.code.split("\ndef ")]
    products = "".join(function for function in functions if "backward_weight" in function.partition("(")[0])
    assert "pipecompile.addmm_(" in products and "aten.mm(" not in products
    torch.testing.assert_close(pipe.step(**inputs), model(**inputs).loss, rtol=2e-2, atol=0)


@pytest.mark.parametrize(
    "use",
    sweep(
        [
            lambda w, h: h @ w[0].T,
            lambda w, h: sum(nn.functional.linear(h, part) for part in w.flatten(0, 1).chunk(2)),
            lambda w, h: h @ w.flatten(0, 1)[3:11],
            lambda w, h: h[:, :4] @ w[1, :, 2:6].t(),
            lambda w, h: (h @ w.unbind()[0]).tanh() @ w.unbind()[0],
        ],
        quick=2,
    ),
)
def test_a_view_of_a_weight_is_cast_with_the_weight(use):
    model = around(lambda net, h: use(net.w, h), w=nn.Parameter(torch.randn(2, WIDTH, WIDTH) / 2))
    pipe = pipecompile.compile(model, 2, microbatches=3, autocast=BF16)
    reference, x = copy.deepcopy(model), rows(48)
    pipe.step(x)
    eager_step(reference, x)  # in float32, which any device's autocast is near to
    assert_same_tensors(pipe.gradients(), gradients_of(reference), 4e-2)
    assert saved_without_rows(pipe) == []


def test_a_weight_is_cast_once_per_update_and_a_frozen_one_only_once():
    model = mlp()
    model.a.requires_grad_(False)
    pipe = pipecompile.compile(model, 1, microbatches=3, autocast=BF16)
    optimizer, state = pipe.optimizer(torch.optim.SGD(model.parameters(), lr=1)), ranks_of(pipe)[0].state

    def casts_after_a_step():
        pipe.step(rows())
        return [state.cast(name, BF16) for name in ("a.weight", "b.weight")]

    first, second = casts_after_a_step(), casts_after_a_step()
    optimizer.step()
    optimizer.zero_grad()
    third = casts_after_a_step()
    assert first[0] is second[0] is third[0] and first[1] is second[1] and not torch.equal(first[1], third[1])


@pytest.mark.parametrize("kind", sweep([torch.optim.SGD, torch.optim.Adafactor], quick=1))
@pytest.mark.parametrize("options", sweep([{"replicas": 2}, {"split_layers": {"head": 2}}], quick=1))
def test_every_way_of_changing_a_weight_reaches_its_cast(kind, options, tmp_path):
    model, batch = TiedLM(), text()
    pipe = pipecompile.compile(model, 4, microbatches=2, autocast=BF16, **options)
    optimizer = pipe.optimizer(kind(model.parameters(), lr=0.5))

    def assert_follows():
        fresh = copy.deepcopy(TiedLM())
        fresh.load_state_dict(pipe.state_dict())
        expected = pipecompile.compile(fresh, 4, plan=pipe.plan, replicas=options.get("replicas", 1), autocast=BF16)
        assert pipe.step(**batch) == expected.step(**batch)
        optimizer.zero_grad()

    pipe.step(**batch)
    pipe.save(tmp_path)
    optimizer.step()
    optimizer.zero_grad()
    for change in (lambda: None, lambda: pipe.load_state_dict(TiedLM().state_dict()), lambda: pipe.load(tmp_path)):
        change()
        assert_follows()
    pipe.copy_to_model()
    nn.init.normal_(model.embed.weight)
    assert_follows()


def test_a_cast_that_widens_is_kept_only_if_it_would_be_saved():
    def middle(net, h):
        return (h.float() @ net.matrix.float() + net.offset.float()).to(h.dtype)

    weights = {"matrix": nn.Parameter(torch.randn(WIDTH, WIDTH)), "offset": nn.Parameter(torch.randn(WIDTH))}
    model = around(middle, **weights).bfloat16()
    pipe = pipecompile.compile(model, 1, microbatches=2)
    assert_step_matches(pipe, copy.deepcopy(model), rows(32).bfloat16(), tolerance=4e-2)
    reads = pipe.stages[0].graphs["forward"].graph.find_nodes(op="call_method", target="weight")
    dtypes = {node.args[1]: node.kwargs.get("dtype") for node in reads}
    assert (dtypes["matrix"], dtypes["offset"]) == (torch.float32, None)


@pytest.mark.parametrize(
    ("microbatches", "steps", "replicas"),
    [(32, 1, 2), pytest.param(64, 1, 1, marks=pytest.mark.slow), pytest.param(1, 64, 1, marks=pytest.mark.slow)],
)
def test_gradients_of_16_bit_weights_lose_nothing_by_adding_up(microbatches, steps, replicas):
    model = Net(lambda net, x, y: nn.functional.mse_loss(net.d(net.c(net.b(net.a(x)))), y)).bfloat16()
    x, y = (rows(2, 256) + 1).bfloat16()
    exact, eager = copy.deepcopy(model).double(), copy.deepcopy(model)
    eager_step(exact, x.double(), y.double())
    eager_step(eager, x, y)

    def error(gradients):
        return max((gradients[name] - true).norm() / true.norm() for name, true in gradients_of(exact).items())

    def error_with(grad_dtype):
        options = {"microbatches": microbatches, "replicas": replicas, "schedule": "1f1b", "grad_dtype": grad_dtype}
        pipe = pipecompile.compile(model, 2 * replicas, **options)
        for part in zip(x.chunk(steps), y.chunk(steps), strict=True):
            pipe.step_with(part, scale=1 / steps)
        return error(pipe.gradients())

    assert error_with("auto") < 1.5 * error(gradients_of(eager)) < error_with(BF16)


@pytest.mark.parametrize(
    ("option", "own", "held", "returned"),
    [
        ("auto", None, torch.float32, BF16),
        pytest.param(torch.float32, None, torch.float32, torch.float32, marks=pytest.mark.slow),
        pytest.param(BF16, None, BF16, BF16, marks=pytest.mark.slow),
        ("auto", BF16, BF16, BF16),
        pytest.param("auto", torch.float32, torch.float32, torch.float32, marks=pytest.mark.slow),
        pytest.param(BF16, torch.float64, torch.float64, torch.float64, marks=pytest.mark.slow),
    ],
)
def test_a_parameters_own_grad_dtype_wins(option, own, held, returned, device):
    model, batch = TiedLM().bfloat16(), text(24)
    reference = copy.deepcopy(model).to(device)
    if own is not None:
        model.embed.weight.grad_dtype = own
    pipe = pipecompile.compile(model, 2, microbatches=2, grad_dtype=option)
    pipe.step(**batch)
    eager_step(reference, **{name: tensor.to(device) for name, tensor in batch.items()})
    parts = [rank.state.gradients().get("embed.weight") for rank in ranks_of(pipe)]
    assert {part.dtype for part in parts if part is not None} == {held}
    gradients = pipe.gradients()
    assert gradients["embed.weight"].dtype is returned
    assert_same_tensors({name: each.to(BF16) for name, each in gradients.items()}, gradients_of(reference), 2e-2)
    assert model.embed.weight.dtype is BF16 and model.blocks[0][0].weight.grad_dtype is BF16


def test_a_grad_dtype_that_is_set_between_steps_is_followed():
    model = mlp().bfloat16()
    pipe = pipecompile.compile(model, 1, microbatches=2, hardware="a100")
    for dtype in (None, BF16, torch.float64):
        if dtype is not None:
            model.b.weight.grad_dtype = dtype
        pipe.zero_grad()
        pipe.step(rows().bfloat16())
        assert ranks_of(pipe)[0].state.gradients()["b.weight"].dtype is (dtype or torch.float32)


def test_a_float32_parameter_may_ask_for_a_narrower_gradient():
    model = mlp()
    reference = copy.deepcopy(model)
    model.b.weight.grad_dtype = reference.b.weight.grad_dtype = BF16
    pipe = pipecompile.compile(model, 2, microbatches=2)
    assert_step_matches(pipe, reference, rows(), tolerance=2e-2)


@pytest.mark.parametrize("shape", [(5, 3, 4), (700, 1, 9), (1, 6, 1), (4, 0, 3)])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_adding_a_product_into_a_wider_total(shape, dtype, is_transposed, device, monkeypatch):
    monkeypatch.setattr(operators, "BLOCK_ELEMENTS", 1)
    (m, k, n), device = shape, device if torch.cuda.is_available() else "cpu"
    left, right = (torch.randint(-3, 4, size, device=device).to(dtype) for size in ((m, k), (k, n)))
    total = torch.randn(n, m, device=device).t() if is_transposed else torch.randn(m, n, device=device)
    expected = total + left.float() @ right.float()
    operators.MIXED_ADDMM(total, left, right)
    torch.testing.assert_close(total, expected)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"grad_dtype": "float32"}, ValueError),
        ({"grad_dtype": torch.int32}, ValueError),
        ({"grad_dtype": None}, ValueError),
        ({"master_weights": "yes"}, TypeError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=f"{next(iter(options))} must be"):
        pipecompile.compile(mlp(), 2, **options)


def test_a_sum_that_would_overflow_float16_skips_the_update():
    model = Net(lambda net, x: net.a(x).float().sum()).half()
    pipe = pipecompile.compile(model, 1, microbatches=8, autocast=torch.float16)
    optimizer = pipe.optimizer(torch.optim.SGD(model.parameters(), lr=1e-6))
    pipe._session.gradients.loss_scale.value = 1.0
    pipe.step(torch.full((8, WIDTH), 1e4).half())  # each row's gradient fits, and their sum does not
    optimizer.step()
    assert torch.equal(pipe.state_dict()["a.weight"], model.a.weight)


def test_a_stored_cut_between_the_casts_of_a_bias_and_a_weight_stays_before_their_layer():
    model, x = mlp(), rows()
    plan = pipecompile.compile(model, 2, example_inputs=x, split_at=["c"], schedule="1f1b", autocast=BF16).plan
    cuts = list(plan.binding.cuts)
    cuts[plan.stages[1].start - 1] = Cut("c", "_to_copy", 1, after="c.bias", before="c.weight")
    stored = replace(plan, binding=replace(plan.binding, cuts=tuple(cuts)))
    pipe = pipecompile.compile(model, 2, example_inputs=x, plan=stored, autocast=BF16)
    assert pipe.stages[1].parameter_names[0] == "c.weight"
