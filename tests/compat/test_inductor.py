"""What we rely on in Inductor. The quick tests hold only library calls and views, so they build no C++."""

import weakref

import pytest
import torch

from pipecompile.compat.inductor import compile_kernel, operator_name
from tests.support.inductor import real_kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("real_kernels")

aten = torch.ops.aten

on_call = []


@torch.library.custom_op("test_inductor::add_into", mutates_args=["total"], tags=[torch.Tag.needs_exact_strides])
def add_into(total: torch.Tensor, term: torch.Tensor) -> None:
    on_call.pop()(term)
    total.add_(term)


def test_a_kernel_writes_in_place_returns_views_and_frees_its_operands_as_it_goes():
    def function(sizes, operands):
        x, weight, total = operands
        product = aten.mm(x, weight)
        add_into(total.t(), product)
        return [product.t(), product.reshape(-1), weight]

    def make_operands(sizes):
        return [torch.empty(sizes[0], 3), torch.empty(3, 2), torch.empty(2, sizes[0])]

    kernel = compile_kernel(function, make_operands, [4], False, {})
    x, weight, total = torch.randn(5, 3), torch.randn(3, 2), torch.ones(2, 5)
    expected, weak_x, arguments, alive = x @ weight, weakref.ref(x), [5, x, weight, total], []
    del x
    on_call.append(lambda term: alive.append(weak_x()))
    transposed, flat, same = kernel.run(arguments)
    assert alive == [None] and torch.equal(total, expected.T + 1)
    assert torch.equal(transposed, expected.T) and transposed.stride() == (1, 2)
    assert transposed.data_ptr() == flat.data_ptr() and same.data_ptr() == weight.data_ptr()


@pytest.mark.slow
@pytest.mark.parametrize("is_fixed", [True, False])
def test_a_fused_value_is_stored_once_for_all_its_views(is_fixed):
    def function(sizes, operands):
        x, total = operands
        doubled = aten.mul(x, 2)
        add_into(total, doubled.t())
        return [doubled.unsqueeze(0), doubled.t(), doubled[:, :2]]

    kernel = compile_kernel(function, lambda sizes: [torch.empty(*sizes, 3), torch.empty(3, *sizes)], [4], is_fixed, {})
    x, read = torch.randn(4, 3), []
    on_call.append(read.append)
    results = kernel.run([*[4][: len(kernel.symbolic)], x, torch.zeros(3, 4)])
    assert torch.equal(results[1], 2 * x.T) and len({tensor.data_ptr() for tensor in (*results, *read)}) == 1


def test_a_kernel_serves_only_the_sizes_that_it_assumed():
    def function(sizes, operands):
        return [aten.mm(operands[0], operands[0]) if sizes[0] % 2 else operands[0].t()]

    def served(size, is_fixed):
        kernel = compile_kernel(function, lambda sizes: [torch.empty(sizes[0], sizes[0])], [size], is_fixed, {})
        return [other for other in range(8) if kernel.serves([other])]

    assert served(5, is_fixed=False) == served(5, is_fixed=False) == [3, 5, 7]  # the second is from Inductor's cache
    assert served(5, is_fixed=True) == [5]
    assert served(1, is_fixed=False) == [1]


def test_an_operator_has_one_name_for_all_its_overloads():
    assert operator_name(aten.add) == operator_name(aten.add.Scalar) == "aten::add"
    assert operator_name(torch.Tensor.reshape) is None
