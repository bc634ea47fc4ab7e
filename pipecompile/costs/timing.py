"""Time each distinct operator call once on the target device."""

from __future__ import annotations

import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.costs.cache import TimingCache
from pipecompile.costs.devices import NOMINAL
from pipecompile.costs.estimates import estimate_all
from pipecompile.costs.formulas import is_free, traffic
from pipecompile.ir.graph import is_eager, method, operands, tensor_type
from pipecompile.ir.operators import op_name
from pipecompile.ir.sizes import Sizes, concrete

MAX_SECONDS = 1.0
MAX_BYTES = 2**30
BUDGET_SECONDS = 10.0
"""An operator expected to take more time or memory than the first two, or met after the budget, is not timed."""
ROUNDS = 5
ENOUGH_SECONDS = 0.25
"""Every call is timed once in each round, until it has had this long, so a machine's drift touches them all alike."""


@dataclass(frozen=True)
class Timings:
    seconds: dict[Node, float]
    timed: set[Node]
    """The nodes whose time does not come from a formula alone."""


@dataclass(frozen=True)
class _Operand:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def make(self) -> Tensor:
        """Zero is a valid index, and a half is in the domain of logarithms and probabilities."""
        reach = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        value = 0.5 if self.dtype.is_floating_point else self.dtype == torch.bool
        storage = torch.full([max(reach, 1)], value, dtype=self.dtype, device=self.device)
        return storage.as_strided(self.shape, self.strides)


def time_nodes(
    nodes: Sequence[Node], sizes: Sizes, device: torch.device, threads: int, skip: Container[Node]
) -> Timings:
    """An operator that cannot be timed gets its formula, scaled by how far the formula was off for its kind."""
    seconds = estimate_all(nodes, sizes, NOMINAL[device.type])
    calls = {node: _call(node, sizes) for node in nodes if not (is_free(node) or is_eager(node) or node in skip)}
    keys = {node: repr(call) for node, call in calls.items()}
    distinct = {key: node for node, key in keys.items()}
    estimates = {key: seconds[node] for key, node in distinct.items()}

    cache = TimingCache(_describe_machine(device, threads))
    known = cache.read()
    wanted = {
        key: calls[distinct[key]]
        for key in sorted(distinct, key=estimates.__getitem__)
        if key not in known and estimates[key] <= MAX_SECONDS and _operand_bytes(distinct[key], sizes) <= MAX_BYTES
    }
    if wanted:
        fresh = _time_calls(wanted, device, threads)
        cache.add(fresh)
        known |= fresh

    by_name: dict[str, list[str]] = defaultdict(list)
    for key in distinct.keys() & known.keys():
        by_name[op_name(distinct[key])].append(key)
    error = {
        name: sum(map(known.__getitem__, ks)) / sum(map(estimates.__getitem__, ks)) for name, ks in by_name.items()
    }
    for node, key in keys.items():
        seconds[node] = known.get(key) or estimates[key] * error.get(op_name(node), 1.0)
    return Timings(seconds, {node for node, key in keys.items() if key in known})


def _call(node: Node, sizes: Sizes) -> tuple[Any, Any, Any]:
    def describe(argument: Any) -> Any:
        if not isinstance(argument, Node):
            return concrete(argument, sizes)
        value = tensor_type(argument)
        shape, strides = (tuple(concrete(size, sizes) for size in part) for part in (value.shape, value.strides))
        return _Operand(shape, strides, value.dtype, value.device)

    if method(node) == "accumulate":
        gradient = operands(node)[0]
        return torch.ops.aten.add_.Tensor, (describe(gradient), describe(gradient)), {}
    return node.target, map_aggregate(node.args, describe), dict(map_aggregate(node.kwargs, describe))


def _operand_bytes(node: Node, sizes: Sizes) -> int:
    return max(concrete(traffic(node), sizes), sum(tensor_type(operand).nbytes(sizes) for operand in operands(node)))


def _time_calls(calls: dict[str, tuple[Any, Any, Any]], device: torch.device, threads: int) -> dict[str, float]:
    samples: dict[str, list[float]] = defaultdict(list)
    deadline = time.monotonic() + BUDGET_SECONDS
    with _as_on_a_rank(device, threads):
        for _, (key, (target, args, kwargs)) in product(range(ROUNDS), calls.items()):
            if time.monotonic() > deadline:
                break
            # An operator without a result is an assertion, which made-up operands may fail.
            if target._schema.returns and sum(samples[key]) < ENOUGH_SECONDS:
                with suppress(RuntimeError, IndexError, ValueError):  # then its formula stands
                    args, kwargs = map_aggregate((args, kwargs), lambda x: x.make() if isinstance(x, _Operand) else x)
                    samples[key].append(_time(partial(target, *args, **kwargs), device))
    return {key: statistics.median_low(times) for key, times in samples.items() if times}


def _time(run: Callable[[], Any], device: torch.device) -> float:
    # A GPU runs while the host goes on, so several launches share each wait.
    launches, wait = (8, partial(torch.cuda.synchronize, device)) if device.type == "cuda" else (1, lambda: None)
    run()
    wait()
    start = time.perf_counter()
    for _ in range(launches):
        run()
    wait()
    return (time.perf_counter() - start) / launches


@contextmanager
def _as_on_a_rank(device: torch.device, threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        gpus = [device] if device.type == "cuda" else []
        with torch.no_grad(), torch.autocast(device.type, enabled=False), torch.random.fork_rng(gpus):
            yield
    finally:
        torch.set_num_threads(before)


def _describe_machine(device: torch.device, threads: int) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return f"{platform.node()} {name} {threads} {torch.__version__} {torch.get_float32_matmul_precision()}"
