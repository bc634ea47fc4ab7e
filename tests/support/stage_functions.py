"""Look into a stage's generated code, and watch it run beside the flat graphs that it was printed from."""

import ast
import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipecompile.ir.graph import Phase
from pipecompile.runtime.executor import Executor

PHASES = [phase.value for phase in Phase]


def functions(code):
    return {node.name: node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef)}


def block_calls(code, phase):
    """How often the function of a phase calls each block."""
    defined = functions(code)
    called = [node.func for node in ast.walk(defined[phase]) if isinstance(node, ast.Call)]
    return Counter(callee.id for callee in called if isinstance(callee, ast.Name) and callee.id in defined)


class Tape(TorchDispatchMode):
    """For each task, its operators, each with the bytes of the step's tensors that are alive when it returns."""

    def __init__(self):
        super().__init__()
        self.tasks, self.task, self._sizes = {}, None, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            made = [] if func._schema.is_mutable else tree_leaves(result)
            for storage in (value.untyped_storage() for value in made if isinstance(value, torch.Tensor)):
                if id(storage) not in self._sizes:
                    self._sizes[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self._sizes.pop, id(storage))
            self.tasks.setdefault(self.task, []).append((str(func), sum(self._sizes.values())))
        return result


def taped_step(pipe, monkeypatch, inputs, is_flat):
    """The results and the tape of a step on one rank. With `is_flat` it runs `stages[i].graphs` in place of the code.

    It adds to the gradients of an earlier step, so that no task allocates one.
    """
    tape, compute = Tape(), Executor._compute
    graphs = [stage.graphs for stage in pipe.stages]

    def taped(executor, task):
        namespace = executor._loaded.stages[task.stage]
        function = graphs[task.stage][task.function].forward if is_flat else namespace[task.function]
        tape.task = task
        with monkeypatch.context() as patch, tape:
            patch.setitem(namespace, task.function, function)
            compute(executor, task)

    pipe.zero_grad()
    torch.manual_seed(0)
    pipe.step(**inputs)
    with monkeypatch.context() as patch:
        patch.setattr(Executor, "_compute", taped)
        loss = pipe.step(**inputs)
    return {"loss": loss, **pipe.gradients()}, tape.tasks
