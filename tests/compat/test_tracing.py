"""What we rely on in PyTorch's tracing machinery. After an upgrade, a failure here names what has changed."""

import math
import operator

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from pipecompile.compat import tracing
from pipecompile.compat.dispatcher import TorchDispatchMode
from pipecompile.ir.sizes import ROWS

aten, CPU = torch.ops.aten, torch.device("cpu")


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten":
            self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def shapes():
    return tracing.SymbolicShapes()


@pytest.fixture
def fake(shapes):
    """Of the shape [b, 4], where b is 6."""
    return shapes.empty([shapes.variable(ROWS, 6), 4], None, torch.float32, CPU)


def test_sizes_are_expressions_in_our_symbols(shapes, fake):
    with tracing.tracing(shapes):
        flat = fake.flatten()
    assert shapes.expression(flat.shape[0]) == 4 * ROWS
    assert shapes.expression(shapes.size(4 * ROWS + 1)) == 4 * ROWS + 1
    assert not shapes.replacements()


def test_a_branch_on_a_size_becomes_a_guard(shapes, fake):
    assert fake.shape[0] < 10
    holds = [all(guard.subs(ROWS, rows) for guard in shapes.guards()) for rows in (1, 2, 9, 10)]
    assert holds == [False, True, True, False]


def test_a_size_that_python_reads_is_fixed(shapes, fake):
    assert not shapes.is_fixed(ROWS)
    assert int(fake.shape[0]) == 6
    assert shapes.is_fixed(ROWS) and shapes.expression(fake.shape[0]) == 6 and sympy.Eq(ROWS, 6) in shapes.guards()


def test_an_ambiguous_size_fixes_the_symbols_of_its_rivals(shapes, fake):
    assert shapes.size(tracing.Fixed(sympy.Integer(6), ROWS)) == 6
    assert shapes.is_fixed(ROWS)


def test_a_copier_repeats_the_layout_without_operators_or_guards(shapes, fake):
    with tracing.tracing(shapes):
        view = tracing.unwrap(tracing.wrap(fake)[:, 1:].mT)
    guards = shapes.guards()
    with Operators() as operators:
        copy = shapes.copier(view)
        operators.seen.clear()
        made = copy()
    assert made is not copy() and tracing.is_only_shape(made)
    assert repr((made.shape, made.stride(), made.storage_offset())) == repr((view.shape, view.stride(), 1))
    assert not operators.seen and shapes.guards() == guards


@pytest.mark.parametrize("read", [torch.Tensor.nonzero, lambda tensor: tensor.sum().item()])
def test_a_fake_tensor_refuses_to_give_values(shapes, fake, read):
    with tracing.tracing(shapes), pytest.raises(tracing.DEPENDS_ON_VALUES) as raised:
        read(fake)
    assert raised.value.func.namespace == "aten"


def test_the_device_of_a_fake_tensor(shapes, fake):
    assert tracing.device_of(fake) == torch.ops.prim.device.default(fake) == CPU


def test_equal_calls_do_not_fill_pytorchs_own_cache(shapes, fake):
    before = shapes.mode.cache_info()
    with shapes.mode:
        fake.sin(), fake.sin()
    assert shapes.mode.cache_info() == before


def test_a_known_value_is_more_than_a_shape(shapes, fake):
    with shapes.mode:
        literal = torch.tensor(2.0)
    assert tracing.is_only_shape(fake)
    assert not tracing.is_only_shape(literal) and not tracing.is_only_shape(torch.ones(2))


def test_a_write_reaches_a_mode_as_a_functional_operator(shapes, fake):
    with tracing.tracing(shapes), Operators() as operators:
        tensor = tracing.wrap(fake)
        assert tracing.is_wrapped(tensor) and not tracing.is_wrapped(fake) and tracing.unwrap(tensor) is fake
        tensor[:, 0].add_(1)
        assert tracing.unwrap(tensor) is not fake
    assert aten.add.Tensor in operators.seen and aten.add_.Tensor not in operators.seen


def test_the_gradient_of_a_written_view_needs_no_as_strided(shapes, fake):
    with tracing.tracing(shapes), Operators() as operators:
        h = tracing.wrap(fake).requires_grad_().sin()
        h[:, 0].mul_(2)
        h.sum().backward()
    assert aten.cos.default in operators.seen and aten.as_strided.default not in operators.seen


def test_tracing_turns_off_checks_of_values_and_turns_them_on_again(shapes, fake):
    torch.distributions.Distribution.set_default_validate_args(True)  # importing Dynamo turns them off
    with tracing.tracing(shapes):
        assert torch.compiler.is_compiling()
        torch.distributions.Normal(tracing.wrap(fake), 1.0)
    assert not torch.compiler.is_compiling() and not tracing.is_wrapped(torch.ones(1))
    with pytest.raises(ValueError):
        torch.distributions.Normal(0.0, -1.0)


def test_real_work_is_hidden_from_every_mode(shapes):
    with tracing.tracing(shapes), Operators() as operators, Functions() as functions:
        assert tracing.for_real(lambda: torch.arange(4).sum().item()) == 6
    assert not operators.seen and not functions.seen


def test_function_modes_can_be_turned_off_alone():
    with Operators() as operators, Functions() as functions, tracing.without_function_modes():
        torch.ones(1)
    assert operators.seen and not functions.seen


def test_the_choice_of_an_attention_kernel(shapes):
    heads = shapes.empty([2, 2, 8, 16], None, torch.float32, CPU)
    operands = {"query": heads, "key": heads, "value": heads}
    assert "flash" in tracing.fused_attention_kernel(shapes, operands)
    assert tracing.fused_attention_kernel(shapes, operands | {"dropout_p": 0.5}) is None


def test_a_mode_sees_into_multi_head_attention():
    x, packed, weight = torch.randn(3, 2, 4), torch.randn(12, 4), torch.randn(4, 4)
    arguments = (x, x, x, 4, 2, packed, None, None, None, False, 0.0, weight, None)
    with Functions() as functions:
        found, _ = tracing.multi_head_attention_body(*arguments, need_weights=False)
    assert F.scaled_dot_product_attention in functions.seen
    assert found.equal(F.multi_head_attention_forward(*arguments, need_weights=False)[0])


def test_a_marked_tensor_counts_as_a_parameter(fake):
    tracing.mark_as_parameter(fake)
    assert isinstance(fake, nn.Parameter)


def test_backward_leaves_function_modes_on_for_hooks():
    x = torch.ones((), requires_grad=True)
    x.register_hook(torch.tanh)
    loss, seed = 2 * x, torch.ones(())
    with Functions() as functions:
        tracing.backward([loss], [seed])
    assert torch.tanh in functions.seen and x.grad == torch.tensor(2.0).tanh()


def test_an_autograd_node_runs_under_the_number_that_it_was_given():
    h, running = torch.ones((), requires_grad=True).sin(), []
    number = tracing.next_autograd_number()
    loss = h.cos()
    loss.grad_fn.register_prehook(lambda gradients: running.append(tracing.running_autograd_number()))
    loss.backward()
    assert running == [number] and tracing.running_autograd_number() is None


def test_a_parameters_hooks():
    parameter = nn.Parameter(torch.ones(1))
    assert tracing.gradient_hooks(parameter) == [] and not tracing.has_accumulation_hooks(parameter)
    parameter.register_hook(torch.tanh)
    parameter.register_post_accumulate_grad_hook(print)
    assert tracing.gradient_hooks(parameter) == [torch.tanh] and tracing.has_accumulation_hooks(parameter)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float32])
def test_a_grad_dtype_that_was_set_is_told_from_the_default(dtype):
    parameter = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    if dtype is not None:
        parameter.grad_dtype = dtype
    assert tracing.own_grad_dtype(parameter) == dtype and parameter.dtype == torch.bfloat16


def test_swapped_tensors_are_what_a_module_reads_and_are_put_back():
    layer = nn.BatchNorm1d(2)
    weight, mean, other, assigned = layer.weight, layer.running_mean, torch.ones(2), torch.ones(2)
    with tracing.swapped(layer, {id(weight): other, id(mean): other}) as contents:
        assert layer.weight is other and layer.running_mean is other
        layer.running_mean = assigned
        assert contents()[id(mean)][0] is assigned
    assert layer.weight is weight and layer.running_mean is mean


def test_a_meta_parameter_gets_values_and_keeps_its_hooks():
    parameter = nn.Parameter(torch.empty(2, device="meta"))
    parameter.register_hook(torch.neg)
    tracing.become(parameter, torch.ones(2))
    parameter.sum().backward()
    assert parameter.tolist() == [1, 1] and parameter.grad.tolist() == [-1, -1]


def test_a_modules_own_code_for_loading():
    class Upgrading(nn.Module):
        def _load_from_state_dict(self, *arguments):
            calls.append(arguments)

    calls, before, after = [], nn.Tanh(), nn.Tanh()
    before.register_load_state_dict_pre_hook(lambda *arguments: None)
    after.register_load_state_dict_post_hook(lambda *arguments: None)
    Upgrading().load_state_dict({})
    assert calls and all(map(tracing.has_own_loading, (Upgrading(), before, after)))
    assert not tracing.has_own_loading(nn.BatchNorm1d(2))


def test_the_buffers_that_a_state_dict_leaves_out():
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("table", torch.ones(2), persistent=False)
    assert list(map(id, tracing.unsaved_buffers(nn.Sequential(layer)))) == [id(layer.table)]


def test_trunc_normal_can_be_intercepted():
    tensor, calls = torch.zeros(2), []
    with tracing.replacing_trunc_normal(lambda tensor, *args, **kwargs: calls.append(args) or tensor):
        nn.init.trunc_normal_(tensor, 0.0, 0.5, -1.0, 1.0)
    assert calls == [(0.0, 0.5, -1.0, 1.0)] and not tensor.any()
    assert nn.init.trunc_normal_(tensor).any()


def test_a_size_expression_as_source(shapes, fake):
    expression = shapes.expression(math.ceil(fake.shape[0] / 4) + fake.shape[0] // 5)
    assert expression.has(tracing.IntTrueDiv)
    assert eval(tracing.python_source(expression), {"math": math, "torch": torch, ROWS.name: 11}) == 3 + 2


def test_a_size_expression_as_nodes():
    graph = torch.fx.Graph()
    tracing.trace_expression(tracing.IntTrueDiv(ROWS, 4), {ROWS: torch.fx.Proxy(graph.placeholder("b"))})
    assert [node.target for node in graph.nodes] == ["b", operator.truediv]


def test_an_autograd_node_knows_the_symbolic_shape_of_its_gradient(shapes, fake):
    with tracing.tracing(shapes):
        result = tracing.wrap(fake).requires_grad_().sin()
    assert list(map(shapes.expression, tracing.gradient_shape(result.grad_fn, 0))) == [ROWS, 4]


def test_a_kept_symbol_stays_in_the_sizes_when_its_value_is_read():
    shapes, reads = tracing.SymbolicShapes(is_kept=ROWS.__eq__), []
    shapes.on_read = reads.append
    size = shapes.variable(ROWS, 6)
    assert tracing.example_value(size + 1) == 7 and not shapes.is_fixed(ROWS)
    assert (int(size), int(2 * size)) == (6, 12) and reads == [ROWS, 2 * ROWS]
    assert shapes.is_fixed(ROWS) and shapes.expression(size) == ROWS and sympy.Eq(ROWS, 6) in shapes.guards()
    assert shapes.size(tracing.Fixed(sympy.Integer(6), ROWS)) == 6 and shapes.expression(size) == 6


def test_a_guard_on_a_temporary_symbol_says_nothing_about_the_others(shapes, fake):
    symbol, guards = sympy.Symbol("c", integer=True, positive=True), shapes.guards()
    assert fake.shape[0] == 2 * shapes.temporary(symbol, 3)
    assert shapes.guards() == guards and shapes.temporary_guards() == [sympy.Eq(ROWS, 2 * symbol)]
