"""Follow the random numbers that the model's Python code uses, and write the prologue that draws them."""

from __future__ import annotations

import operator
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode

from pipecompile.capture import conditions
from pipecompile.capture.draws.drawing_calls import CannotRepeatError, describe_call, repeat_call
from pipecompile.capture.draws.gates import Edge, Gates, edge_of
from pipecompile.capture.draws.interception import (
    drawing_functions,
    enclosing_function,
    generator_of,
    intercepting,
    is_uniform,
    steers_generator,
)
from pipecompile.capture.draws.numbering import Branch, ForwardPass, numbers_changed
from pipecompile.capture.draws.prologue import Prologue
from pipecompile.capture.draws.skips import find_skips
from pipecompile.capture.draws.stand_in import Draw, DrawnStandIn, stand_in_for
from pipecompile.capture.draws.trials import NotSkippableError, Script, final_script
from pipecompile.capture.fake_tensors import FakeTensors
from pipecompile.capture.masks import MaskCondition
from pipecompile.capture.origins import model_site, was_raised_under
from pipecompile.capture.python_state import Snapshot, global_random_state
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.retry_state import DrawAnotherWay, GlobalName, RetryState, Site, UntraceableError
from pipecompile.capture.values import FORCED_OPERATORS, Values
from pipecompile.compat import tracing
from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import EagerCall
from pipecompile.ir.graph import (
    DRAWN,
    Phase,
    ancestors,
    body,
    call_ctx,
    context,
    ctx_key,
    info,
    new_graph,
    result_types,
)
from pipecompile.ir.operators import has_effect, is_random, op_name
from pipecompile.ir.sizes import has_rows

_TRUTHS = (Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero, Tensor.equal, torch.equal)
_MAKE_TENSORS = (torch.tensor, torch.as_tensor, torch.asarray)
_FROM_NUMPY = GlobalName(vars(torch), "from_numpy")


def follow_draws(record: Callable[[Script], tuple[list[Node], Draws]], first: Script) -> list[Node]:
    """Record the model's call afresh as often as its branches need. Returns the nodes of the last forward pass."""
    try:
        forward, draws = record(first)
        if draws.is_trial:
            forward, _ = record(final_script(draws.trial(), lambda script: record(script)[1].trial()))
        return forward
    except NotSkippableError as reason:
        traceback.clear_frames(reason.__traceback__)  # until then torch 2.11's checkpoint keeps its hooks on
        origin = reason.branch.origin
        cause = f"Python code branches on a value that depends on a random number, at {origin}, and {reason}"
        raise UntraceableError(cause, "Compute both sides and choose with torch.where", origin.modules) from None


class Draws(TorchFunctionMode):
    """The draws of one call of the model. As a function mode it sees Python read the random tensors."""

    def __init__(
        self, recorder: Recorder, values: Values, retry: RetryState, script: Script, device: torch.device
    ) -> None:
        super().__init__()
        self._recorder, self._values, self._retry, self.script, self._device = recorder, values, retry, script, device
        self.forward: ForwardPass | None = None
        """The forward pass once it has ended, if it had branches."""

        self._prologue = new_graph()
        self._copies = {context(recorder.graph): context(self._prologue)}
        self._branches: dict[Node, Branch] = {}
        """By their questions."""
        self._moved: dict[Node, Site] = {}
        """The joint graph's random operators that the prologue runs instead, each with the code that reads it."""
        self._arrays: dict[Node, Node] = {}
        """For each array in the prologue that became a tensor, the joint graph's input."""
        self._sites: set[Site] = set()
        self._latest: Draw | None = None
        self._frozen: UntraceableError | None = None
        """For the first draw that Python made while tracing."""
        self._is_over = self._is_paused = self._is_steered = self._has_given_up = False

        # These are kept from the first branch on.
        self._edges: dict[Node, Edge | None] = {}
        self._without_grad: set[Node] = set()
        self._hooks: list[tuple[Hashable, Node]] = []
        self._gates: Gates | None = None

    def again(self) -> Draws:
        """For a further call that takes the same branches, and whose nodes are thrown away."""
        return Draws(self._recorder, self._values, self._retry, Script(self.script.answers), self._device)

    @contextmanager
    def following(self, model: torch.nn.Module) -> Iterator[None]:
        """For both passes. The function mode is for the forward pass alone."""
        functions = [*drawing_functions(model), *self._retry.host_functions]
        generators = Snapshot(global_random_state())
        try:
            with intercepting(functions, self._call_on_host), intercepting([_FROM_NUMPY], self._from_numpy):
                yield
        except Exception as error:
            self._blame_draw(error)
            raise
        finally:
            self._is_over = True
        if self._has_given_up:  # the model has caught the signal
            raise DrawAnotherWay
        if self._frozen is not None and not self._is_steered:
            raise self._frozen
        if self._sites and generators.change():  # by a function that was not intercepted
            self._draw_another_way(self._sites.pop(), None)
        if self._gates is not None:
            self._gates.finish()
        self._check_moved()

    def end_forward(self, outputs: Hashable, eager: Mapping[str, EagerCall], before: Snapshot) -> None:
        """In the final pass this compares the trials with it, and adds the gates."""
        if not self._branches:
            return
        recorder, values = self._recorder, self._values
        recorder.update_types()
        assumptions = [graph for _, graph in values.masks]
        assumptions += [graph for call in values.host_calls for graph in call.graphs]
        for condition in values.conditions:
            assumptions.append(
                condition.check.mask.node.graph if isinstance(condition, MaskCondition) else condition.graph
            )
        forward = self.forward = ForwardPass(
            nodes=body(recorder.graph),
            branches=list(self._branches.values()),
            arrays=list(self._arrays),
            outputs=outputs,
            state=tracing.for_real(lambda: numbers_changed(before)),
            assumptions=assumptions,
            hooks=self._hooks,
            held=frozenset(self._edges),
            without_grad=frozenset(self._without_grad),
            constants=recorder.constants,
            eager=eager,
            sizes=values.batch.sizes,
            guards=recorder.shapes.guards(),
        )
        if self.script.trials:
            skips = tracing.for_real(lambda: find_skips(forward, self.script.trials))
            self._gates = Gates(recorder, skips, self._edges)

    @property
    def is_trial(self) -> bool:
        """Whether only the forward pass is wanted."""
        return self.forward is not None and not self.script.trials

    def trial(self) -> ForwardPass:
        assert self.forward is not None  # nothing before the first branch depends on the script
        return self.forward

    def before_backward(self, loss: Tensor, fakes: FakeTensors) -> None:
        if self._gates is not None:
            weights = {id(source.tensor): source.name for source in fakes.of_kind(Op.WEIGHT)}
            self._gates.gate_gradients(loss, weights)

    def guards(self) -> list[sympy.Basic]:
        """What the other sides of the branches assume of the sizes."""
        return [guard for trial in self.script.trials for guard in trial.guards]

    def prologue(self) -> Prologue | None:
        """None if the graph has no drawn input."""
        if not self._branches and not self._arrays:
            return None
        graph, shapes = self._prologue, {}
        for branch in self._branches.values():
            truth = graph.call_function(bool, (branch.question,))
            call_ctx(graph, Op.OUTPUT, ctx_key(branch.gate), graph.call_function(operator.eq, (truth, branch.answer)))
        for array, source in self._arrays.items():
            call_ctx(graph, Op.OUTPUT, ctx_key(source), array)
            shapes[ctx_key(source)] = self._values.batch.shapes[ctx_key(source)]
        return Prologue(graph, shapes, None if self._gates is None else self._gates.paths)

    # Random tensors

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _MAKE_TENSORS and args and type(args[0]) is DrawnStandIn:
            return self._as_tensor(args[0].draw, *args[1:], **kwargs)
        if (func in _TRUTHS or func is Tensor.item) and (answer := self._read(func, args)) is not NotImplemented:
            return answer
        if not self._branches or getattr(func, "__name__", None) == "__get__":
            return func(*args, **kwargs)
        given = self._watch((args, tuple(kwargs.values())))
        if func is Tensor.register_hook:
            hook = args[-1]
            self._hooks.append((getattr(hook, "__code__", type(hook)), self._recorder.node_of(args[0])))
        result = func(*args, **kwargs)
        results = self._watch(result)
        if not torch.is_grad_enabled():
            self._without_grad.update(node for node in results if node not in given)
        return result

    def _watch(self, values: Any) -> list[Node]:
        """Note where these tensors' gradients go, since a gate will have to send one there."""
        if isinstance(values, (tuple, list)):
            return [node for value in values for node in self._watch(value)]
        if not isinstance(values, Tensor) or not tracing.is_wrapped(values):
            return []
        with tracing.without_function_modes():
            node = self._recorder.node_of(values)
            if self._edges.get(node) is None:
                self._edges[node] = edge_of(values)
        return [node]

    def _read(self, func: Callable[..., Any], tensors: tuple[Any, ...]) -> Any:
        """Answer for a value that depends on random numbers for the whole batch, and on no parameter."""
        site = model_site()
        if site is None or site in self._retry.unfollowed_draws or not all(map(tracing.is_wrapped, tensors)):
            return NotImplemented
        nodes = [self._recorder.node_of(tensor) for tensor in tensors]
        unknown = [node for node in ancestors(nodes) if conditions.unknown_source(node)]
        if not unknown or not all(map(_is_drawn_once, unknown)):
            return NotImplemented
        copies = tuple(map(self._copy, nodes))
        if conditions.foregone(nodes[0]) is not None:  # the prologue still draws it, so later draws are eager's
            return NotImplemented
        self._moved |= dict.fromkeys(unknown, site)
        if func is Tensor.item:
            example = tracing.for_real(lambda: torch.zeros((), dtype=tensors[0].dtype, device="cpu").item())
            node = self._prologue.call_function(Tensor.item, copies)
            return self._stand_in(node, None, example, op_name(nodes[0]) == "rand", site, None)
        return self._decide(site, copies[0] if len(copies) == 1 else self._prologue.call_function(func, copies))

    def _copy(self, node: Node) -> Node:
        """The same value in the prologue."""
        if node not in self._copies:
            for earlier in ancestors([node], skip=self._copies.__contains__):
                self._copies[earlier] = self._prologue.node_copy(earlier, self._copies.__getitem__)
        return self._copies[node]

    def _check_moved(self) -> None:
        """The ranks would draw another number than the driver, so the graph must not need it."""
        if not self._moved:
            return
        nodes = body(self._recorder.graph)
        live, draws = (
            set(ancestors(filter(has_effect, nodes))),
            Counter(info(node).draw for node in nodes if is_random(node)),
        )
        for node, site in self._moved.items():
            if node in live or draws[info(node).draw] > 1:  # the model may rewind the generator to draw it again
                self._draw_another_way(site, None)

    # Python's and NumPy's generators

    def _call_on_host(self, function: Callable[..., Any], caller: FrameType, args: Any, kwargs: Any) -> Any:
        recorder, site = self._recorder, (caller.f_code, caller.f_lasti)
        if recorder.phase is not Phase.F and site in self._sites:  # a checkpoint draws it again
            self._draw_another_way(site, None)
        if steers_generator(function):  # the driver would not, so no draw can be left to it
            self._is_steered = True
            if self._sites:
                self._draw_another_way(self._sites.pop(), None)
        is_unfollowed = self._is_paused or self._is_steered or site in self._retry.unfollowed_draws
        if is_unfollowed or recorder.phase is not Phase.F:
            return self._call_while_tracing(function, args, kwargs)

        self._sites.add(site)
        around = enclosing_function(caller)
        place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        try:
            call, leaves, shape, example = describe_call(function, args, kwargs, place, recorder, self._values.batch)
        except CannotRepeatError:
            self._draw_another_way(site, around)
        node = self._prologue.call_function(repeat_call, (call, map_arg(leaves, self._copy), shape))
        return self._stand_in(node, shape, example, is_uniform(function, args, kwargs), site, around)

    def _call_while_tracing(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The result is a constant of the graph. That is right only if the model sets the generator's state itself."""
        if self._frozen is None and (generator := generator_of(function)):
            self._frozen = self._recorder.untraceable(
                f"each call of the model changes {generator}'s state, and a compiled graph would freeze what it draws",
                "Draw it with torch",
            )
        was_paused, self._is_paused = self._is_paused, True
        try:
            return function(*args, **kwargs)
        finally:
            self._is_paused = was_paused

    def _from_numpy(self, function: Callable[..., Any], caller: FrameType, args: Any, kwargs: Any) -> Any:
        return self._as_tensor(args[0].draw) if args and type(args[0]) is DrawnStandIn else function(*args, **kwargs)

    def _as_tensor(self, draw: Draw, *others: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
        """An array becomes an input of the graph. Its example joins the batch, for modules that are probed."""
        if draw.shape is None or others or options or draw.node.graph is not self._prologue:
            draw.give_up()
        if draw.node not in self._arrays:
            example = tracing.for_real(lambda: torch.tensor(draw.example, device="cpu"))
            source = self._arrays[draw.node] = self._input(draw.shape, example.dtype)
            name, shape = ctx_key(source), tuple(int(size) if size.is_Integer else size for size in draw.shape)
            self._values.batch = self._values.batch.with_tensors({name: example}, {name: shape})
        fake = self._recorder.fake_of(self._arrays[draw.node])
        assert fake is not None
        return tracing.wrap(fake).to(device or "cpu", dtype, copy=True)

    def _stand_in(
        self, node: Node, shape: Any, example: Any, is_unit: bool, site: Site, around: GlobalName | None
    ) -> Any:
        give_up = partial(self._draw_another_way, site, around)
        self._latest = Draw(node, shape, example, is_unit, partial(self._decide, site), give_up)
        return stand_in_for(self._latest)

    # Both

    def _decide(self, site: Site, question: Node) -> bool:
        if self._is_over or self._recorder.phase is not Phase.F:
            self._draw_another_way(site, None)
        if question not in self._branches:
            gate = self._input((), torch.bool)
            answer = self.script.answer(len(self._branches))
            self._branches[question] = Branch(site, info(gate).origin, question, answer, gate)
        return self._branches[question].answer

    def _input(self, shape: Any, dtype: torch.dtype) -> Node:
        recorder = self._recorder
        fake = recorder.shapes.empty([recorder.shapes.size(size) for size in shape], None, dtype, self._device)
        recorder.source(Op.INPUT, f"{DRAWN}{len(self._branches) + len(self._arrays)}", fake)
        return recorder.node_of(fake)

    def _draw_another_way(self, site: Site, around: GlobalName | None) -> NoReturn:
        """Let the driver call the function `around` the draw. Failing that, the draw is made while tracing."""
        if around is not None and not any(map(around.is_same, self._retry.host_functions)):
            self._retry.host_functions.append(around)
        else:
            self._retry.unfollowed_draws.add(site)
        self._has_given_up = True
        raise DrawAnotherWay

    def _blame_draw(self, error: Exception) -> None:
        """Start again if a stand-in was refused, or if one side of the latest branch only raises."""
        if self._latest is not None and isinstance(error, TypeError) and DrawnStandIn.__name__ in str(error):
            self._latest.give_up()
        if self._branches and self.forward is None and self._retry.forced_branch is None:
            latest = list(self._branches.values())[-1]
            last = info(body(self._recorder.graph)[-1])
            is_near = last.position - info(latest.gate).position < FORCED_OPERATORS
            if is_near and last.origin.modules == latest.origin.modules and was_raised_under(error, latest.site):
                self._draw_another_way(latest.site, None)


def _is_drawn_once(node: Node) -> bool:
    """Whether it is a random operator that draws the same for any number of rows."""
    return is_random(node) and not any(has_rows(size) for result in result_types(node) for size in result.shape)
