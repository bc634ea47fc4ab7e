"""What we rely on in PyTorch's dispatcher. After an upgrade, a failure here names the private name that changed."""

import traceback
from collections import namedtuple

import torch

from pipecompile.compat import dispatcher

aten = torch.ops.aten


class Listener(dispatcher.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.stacks = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.append(func)
        self.stacks.append([frame for frame, _ in traceback.walk_stack(None)])
        return func(*args, **(kwargs or {}))


def test_a_mode_sees_the_operators_of_forward_and_backward():
    x = torch.ones((), requires_grad=True)
    with Listener() as listener:
        x.sin().backward()
    assert {aten.sin.default, aten.cos.default} <= set(listener.operators)


def test_only_the_dispatcher_runs_between_autograds_engine_and_a_mode():
    loss = torch.ones((), requires_grad=True).sin()
    with Listener() as listener:
        loss.backward()
    stack = listener.stacks[listener.operators.index(aten.cos.default)]
    engine = [frame.f_code.co_name for frame in stack].index(dispatcher.BACKWARD_FUNCTION)
    modules = [frame.f_globals["__name__"] for frame in stack[:engine]]
    assert all(module.startswith((*dispatcher.DISPATCHER_MODULES, __name__)) for module in modules)


def test_mapping_over_tensors_keeps_containers_and_other_values():
    Pair = namedtuple("Pair", "left right")
    tree = {"a": [torch.ones(2), 3], "b": Pair(torch.ones(5), "text")}
    assert dispatcher.tree_map_only(torch.Tensor, len, tree) == {"a": [2, 3], "b": Pair(5, "text")}


def test_a_write_through_a_view_raises_the_version():
    x = torch.ones(3)
    before = dispatcher.version(x)
    x[1:].zero_()
    assert dispatcher.version(x) > before
    with torch.inference_mode():
        assert dispatcher.version(torch.ones(3)) == 0


def test_a_schema_names_an_operator_and_its_arguments():
    schema = dispatcher.schema(aten.add.Tensor)
    assert schema.name == "aten::add" and len(schema.returns) == 1 and not schema.is_mutable
    assert [(formal.name, formal.default_value) for formal in schema.arguments][1:] == [("other", None), ("alpha", 1)]
    assert dispatcher.schema(len) is None


def test_what_a_schema_says_of_results():
    assert dispatcher.returns_tensors(aten.sin.default) and dispatcher.returns_tensors(aten.split.Tensor)
    assert not dispatcher.returns_tensors(aten.is_nonzero.default)
    assert dispatcher.returns_nothing(aten._assert_async.msg) and not dispatcher.returns_nothing(aten.sin.default)


def test_what_a_schema_says_of_writes():
    assert dispatcher.is_mutable(aten.add_.Tensor) and not dispatcher.is_mutable(aten.view.default)
    assert dispatcher.written_arguments(aten.add_.Tensor, ("x", "y"), {}) == ["x"]
    assert dispatcher.written_arguments(aten.add.out, ("x", "y"), {"out": "z"}) == ["z"]
    assert dispatcher.written_arguments(aten.view.default, ("x", [1]), {}) == []


def test_the_registration_of_a_custom_op():
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    definition = torch.library.custom_op("compat_test::double", double, mutates_args=())
    found = dispatcher.registration(torch.ops.compat_test.double.default)
    assert (found.name, found.signature) == ("compat_test::double", "(Tensor x) -> Tensor")
    assert found.function is double and not found.has_several_kernels
    definition.register_kernel("cpu", lambda x: x + x)
    assert dispatcher.registration(torch.ops.compat_test.double.default).has_several_kernels


def test_the_registration_of_a_librarys_operator_names_its_file():
    library = torch.library.Library("compat_test", "FRAGMENT")
    library.define("triple(Tensor x) -> Tensor")
    found = dispatcher.registration(torch.ops.compat_test.triple.default)
    assert found.function is None and __file__ in found.files
