"""Follow what the backward pass writes to: by a hook, a custom function, or a checkpoint that runs a layer again.

Batch norm under the model's own `checkpoint` moves its running averages twice in a step, and so does the graph:

    forward: m1 = lerp(m0, mean(x)); update(m1)      backward: m2 = lerp(m1, mean(x))
    becomes   forward: m1 = lerp(m0, mean(x))        backward: m2 = lerp(m1, mean(x)); update(m2)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from pipecompile.capture.fake_tensors import FakeSource, FakeTensors
from pipecompile.capture.origins import ModuleStack
from pipecompile.capture.recorder import Recorder
from pipecompile.compat import tracing
from pipecompile.errors import CaptureError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Origin, ancestors, body, ctx_key, ctx_op, info, last_node

Contents = Callable[[], Mapping[int, list[Any]]]
"""By the id of a parameter or a buffer, what the modules now hold in its places."""


class BackwardWrites(TorchFunctionMode):
    """Is made between the passes. As a function mode around the backward pass, it notes the model's lines."""

    def __init__(self, recorder: Recorder, modules: ModuleStack, fakes: FakeTensors, contents: Contents) -> None:
        super().__init__()
        self._recorder, self._modules, self._fakes, self._contents = recorder, modules, fakes, contents
        self._after_forward = {id(source): _values(held) for source, held in self._held()}
        self._lines: dict[Node, Origin] = {}
        """Of the nodes that Python code has made. Their own origin is that of the node being differentiated."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = last_node(self._recorder.graph)
        result = func(*args, **(kwargs or {}))
        if (last := last_node(self._recorder.graph)) is not before:
            self._lines[last] = self._modules.origin()
        return result

    def record_updates(self) -> None:
        """Give each written buffer its last value, and refuse a write to a parameter or to a constant."""
        updates = {ctx_key(node): node for node in body(self._recorder.graph) if ctx_op(node) is Op.UPDATE}
        for source, held in self._held():
            before = self._after_forward.get(id(source), [source.fake])
            if all(now is old for now, old in zip(_values(held), before, strict=True)):
                continue
            self._check(source, held)
            if source.name in updates:
                self._recorder.graph.erase_node(updates[source.name])
            self._recorder.call(Op.UPDATE, source.name, held[0])

    def _check(self, source: FakeSource, held: list[Any]) -> None:
        new, old = held[0], source.fake
        if source.kind is Op.WEIGHT:
            cause = f"changes the parameter {source.name}"
            way_out = "Make that change between steps, with pipe.load_state_dict() or an optimizer"
        elif source.kind is Op.CONSTANT:
            cause = f"writes to a tensor of shape {list(old.shape)} that is neither a parameter nor a buffer"
            way_out = "Register it with register_buffer()"
        elif not isinstance(new, Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
            cause = f"replaces the buffer {source.name} by something of another shape or dtype"
            way_out = "Give it its final shape beforehand"
        elif any(other is not new for other in held):
            cause = f"replaces the buffer {source.name} in only some of the modules that share it"
            way_out = "Write to it in place"
        else:
            return
        raise CaptureError(f"the backward pass {cause}, at {self._place_of(new)}. {way_out}.")

    def _place_of(self, value: Any) -> Origin:
        """The line that wrote a value. If that was through a view, further nodes have put it into the whole tensor."""
        if not isinstance(value, Tensor):
            return Origin()
        node = self._recorder.node_of(value)
        written = set(ancestors([node]))
        return next((line for made, line in reversed(self._lines.items()) if made in written), info(node).origin)

    def _held(self) -> list[tuple[FakeSource, list[Any]]]:
        contents = self._contents()
        sources = self._fakes.of_kind(Op.WEIGHT, Op.BUFFER, Op.CONSTANT)
        return [(source, contents.get(id(source.real), [source.tensor])) for source in sources]


def _values(held: list[Any]) -> list[Any]:
    return [tracing.unwrap(item) if isinstance(item, Tensor) else item for item in held]
