"""Give the ranks the modules that they run eagerly, and have each step's calls checked against the whole batch."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.fx import Node

from pipecompile.compiler.executable import Executable
from pipecompile.errors import CaptureError, OnceWarner, PipeCompileError, RankError
from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import EagerCall, RowAxes, Seeds
from pipecompile.ir.graph import TensorType, ctx_key, is_eager, result_types, tensor_type
from pipecompile.ir.sizes import Sizes, concrete, has_rows
from pipecompile.launch import wire
from pipecompile.launch.cluster import Cluster
from pipecompile.ops.bindings import bindings
from pipecompile.runtime.eager_commands import (
    EagerReport,
    adopt_eager_calls,
    check_eager_calls,
    code_of,
    failed_eager_call,
    logged_eager_calls,
)
from pipecompile.runtime.joined_call import Finding
from pipecompile.runtime.rank import Rank
from pipecompile.utils.libraries import is_users_code

_TOO_LARGE = Finding("its arguments are too large to be collected from several replicas", mixes_rows=False)


class EagerChecks:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._adopted: Executable | None = None
        self._checked: dict[str, Node] = {}
        """The calls of that executable that are checked, by name, in the model's order."""
        self._given_up: set[str] = set()
        """The modules of which a warning has said that they cannot be checked."""
        self._warn_once = OnceWarner()

    def adopt(self, executable: Executable) -> None:
        """Send each rank the modules that it runs eagerly, unless it has those of this executable."""
        if executable is self._adopted:
            return
        calls, plan = executable.staged.trace.joint.eager, executable.plan
        self._adopted, self._checked = None, {}
        by_rank: list[dict[str, EagerCall]] = [{} for _ in range(plan.ranks)]
        for node, position in _eager_nodes(executable):
            if Op(node.target) is Op.EAGER:
                name, axes = ctx_key(node), _row_axes(node)
                call = replace(calls[name], users_modules=_users_modules(calls[name]))
                if self._needs_check(executable, call, axes):
                    self._checked[name], call = node, replace(call, row_axes=axes)
                by_rank[position][name] = call
            else:
                by_rank[position].setdefault(ctx_key(node), calls[ctx_key(node)])
        if calls:
            try:
                replies = self._cluster.call(adopt_eager_calls, lambda rank: (by_rank[rank % plan.ranks],))
            except (pickle.PicklingError, TypeError):
                for call in calls.values():
                    _check_can_be_sent(call)
                raise
            for own, reply in zip(by_rank, replies, strict=False):
                for name, call in own.items():
                    self._compare_code(call, reply[name])
        self._adopted = executable

    def check(self, executable: Executable, sizes: Sizes, seeds: Seeds) -> frozenset[str]:
        """After a step. Raises CaptureError if a module has mixed rows, and warns of what cannot be ruled out.

        Returns the keys of the weights that have turned out to get no gradient.
        """
        calls = executable.staged.trace.joint.eager
        if not calls:
            return frozenset()
        findings, changes, with_gradient, unused_once = self._report(executable, self._checked, sizes, seeds)
        if unused := sorted(unused_once - with_gradient):  # an optimizer would decay a weight whose gradient is zero
            self._cluster.call(Rank.zero_grad, lambda rank: (unused, True))
        for name, change in changes.items():  # first, since such a change may be why results differ
            self._warn_once(
                f"{calls[name].module} runs eagerly, as {calls[name].cause}, and on this batch it changed {change}. "
                "The ranks do not keep Python state as eager would. If a result depends on it, hold it in a buffer."
            )
        for name, finding in findings.items():
            if finding.mixes_rows:
                raise _mixing_error(executable, name, finding)
        for name, finding in findings.items():
            self._warn_once(
                f"{calls[name].module} runs eagerly, as {calls[name].cause}, and may mix the rows of the batch. That "
                f"cannot be checked, since {finding.text}. If it does, pass {_unsplit(executable)}."
            )
            self._given_up.add(calls[name].module)
            self._adopted = None
        return frozenset(unused)

    def explain(self, error: RankError, executable: Executable, sizes: Sizes, seeds: Seeds) -> None:
        """After a failed step. Raises CaptureError if a module failed only because it lacked the other rows."""
        findings = {}
        with suppress(PipeCompileError):  # after a fatal error there are no ranks left to ask
            if self._checked:
                name = self._cluster.call(failed_eager_call, lambda rank: ())[error.rank]
                findings = self._report(executable, [] if name is None else [name], sizes, seeds).findings
        for name, finding in findings.items():
            if finding.mixes_rows:
                raise _mixing_error(executable, name, finding) from error

    def _compare_code(self, call: EagerCall, on_rank: Mapping[str, str | None]) -> None:
        """A worker imports its modules afresh, so it lacks the patches that the script has made to them."""
        if self._cluster.index is not None:  # under torchrun every process runs the script
            return
        for path, identity in code_of(call).items():
            if identity is not None and on_rank.get(path) not in (None, identity):
                self._warn_once(
                    f"{call.module} runs eagerly, as {call.cause}. It calls {path}, which the script has replaced, and "
                    "the workers run the original. Use a subclass, or launch with torchrun."
                )

    def _needs_check(self, executable: Executable, call: EagerCall, axes: RowAxes) -> bool:
        """A module that is known to mix rows gets a part of the batch only where the user has accepted that."""
        is_split = executable.plan.microbatches * executable.replicas.working > 1
        sees_rows = any(axis is not None for axis in (*axes.operands, *axes.results))
        return (
            is_split and sees_rows and not (call.mixes_rows or call.keeps_rows_apart or call.module in self._given_up)
        )

    def _report(self, executable: Executable, names: Collection[str], sizes: Sizes, seeds: Seeds) -> EagerReport:
        """Check these calls. The first replica does the work, with the others' calls."""
        depth, working = executable.plan.ranks, executable.replicas.working
        logs: list[Any] = []
        if names and working > 1:
            logs = self._cluster.call(logged_eager_calls, lambda rank: (rank >= depth,))
        is_too_large = None in logs
        numbers = {name: _numbers(self._checked[name], sizes) for name in names}
        microbatches = executable.plan.microbatches * working

        def arguments(rank: int) -> tuple[Any, ...]:
            if rank >= depth or is_too_large:
                return {}, [], microbatches, seeds
            return numbers, logs[rank + depth :: depth], microbatches, seeds

        replies = self._cluster.call(check_eager_calls, arguments)
        findings = {name: reply.findings[name] for name in names for reply in replies if name in reply.findings}
        return EagerReport(
            findings=dict.fromkeys(names, _TOO_LARGE) if is_too_large else findings,
            changes={name: change for reply in replies for name, change in reply.changes.items()},
            with_gradient=set().union(*(reply.with_gradient for reply in replies)),
            unused_once=set().union(*(reply.unused_once for reply in replies)),
        )


def _check_can_be_sent(call: EagerCall) -> None:
    try:
        wire.dumps(call)
    except (pickle.PicklingError, TypeError) as error:
        raise CaptureError(
            f"{call.module} runs eagerly, as {call.cause}. But what its hooks or functions refer to cannot be copied "
            f"to a worker ({error}). Remove that reference, or launch with torchrun."
        ) from None


def _users_modules(call: EagerCall) -> frozenset[str]:
    found = set()

    def is_users(name: str) -> bool:
        if is_users_code(getattr(sys.modules.get(name), "__file__", None), name):
            found.add(name)
        return name in found

    bindings(call.call.references, is_users)
    return frozenset(found)


def _eager_nodes(executable: Executable) -> Iterator[tuple[Node, int]]:
    """Each with the position of its rank in a replica."""
    for stage, position in zip(executable.staged.stages, executable.plan.placement, strict=True):
        for node in filter(is_eager, stage.nodes()):
            yield node, position


def _operands(node: Node) -> list[Any]:
    operands: Any = node.args[2]
    return list(operands)


def _row_axes(node: Node) -> RowAxes:
    operands = [_row_axis(tensor_type(operand)) if isinstance(operand, Node) else None for operand in _operands(node)]
    return RowAxes(tuple(operands), tuple(map(_row_axis, result_types(node))))


def _row_axis(tensor: TensorType) -> int | None:
    return next((axis for axis, size in enumerate(tensor.shape) if has_rows(size)), None)


def _numbers(node: Node, sizes: Sizes) -> dict[int, Any]:
    operands = enumerate(_operands(node))
    return {index: concrete(operand, sizes) for index, operand in operands if not isinstance(operand, Node)}


def _mixing_error(executable: Executable, name: str, finding: Finding) -> CaptureError:
    call = executable.staged.trace.joint.eager[name]
    dropped = " All gradients have been cleared." if executable.staged.training else ""
    return CaptureError(
        f"{call.module} mixes the rows of the batch: {finding.text}. It runs eagerly, on one micro-batch at a time, as "
        f"{call.cause}. Pass {_unsplit(executable)}, or make each row's result depend on that row alone.{dropped}"
    )


def _unsplit(executable: Executable) -> str:
    return "microbatches=1 and replicas=1" if executable.replicas.count > 1 else "microbatches=1"
