"""Turn generated source into functions whose tracebacks show that source."""

from __future__ import annotations

import builtins
import hashlib
import linecache
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipecompile.ir.program import BLOCKS_MODULE, Payload, Program
from pipecompile.runtime.constants import shared
from pipecompile.runtime.inductor import BlockKernels, compiled_function, kernels_for

BLOCKS_FILE = f"{BLOCKS_MODULE}.py"


class CompileProgress(NamedTuple):
    """How far a rank is with compiling its blocks."""

    is_finished: bool
    warnings: list[str]
    """Why some of them run uncompiled."""


class LoadedProgram:
    def __init__(self, program: Program, constants: Mapping[str, Tensor]) -> None:
        self.program, self.constants = program, shared(constants)
        self.step = _execute(program.code, rank_file(program.rank), program.folder)["step"]
        scope = {"__builtins__": _importing(_execute(program.block_code, BLOCKS_FILE, program.folder))}
        self.stages = {
            index: _execute(code, stage_file(index), program.folder, scope)
            for index, code in program.stage_code.items()
        }
        shapes = {payload.shape for channel in program.channels.values() for payload in channel.payloads}
        self._shapes = {shape: compile(shape, "<shape>", "eval") for shape in shapes}
        self._kernels: dict[tuple[int, str], BlockKernels] = {}

    def compile_more(self, device: torch.device, microbatches: Sequence[Mapping[str, int]]) -> CompileProgress:
        """Compile one more kernel for these sizes. Ranks that meet after each wait for no more than one."""
        for (stage, name), spec in self.program.blocks.items():
            if (stage, name) not in self._kernels:
                function = self.stages[stage][name]
                self._kernels[stage, name] = kernels_for(function, spec, device)
                self.stages[stage][name] = compiled_function(function, spec, self._kernels[stage, name])
            if self._kernels[stage, name].compile_one(microbatches):
                return CompileProgress(is_finished=False, warnings=[])
        warnings = [kernels.warning for kernels in self._kernels.values() if kernels.warning]
        return CompileProgress(is_finished=True, warnings=warnings)

    def shape(self, payload: Payload, sizes: Mapping[str, int]) -> list[int]:
        return eval(self._shapes[payload.shape], {"math": math, "torch": torch}, sizes)


def stage_file(index: int) -> str:
    return f"stage_{index}.py"


def rank_file(rank: int) -> str:
    return f"rank_{rank}.py"


def _importing(blocks: Mapping[str, Any]) -> dict[str, Any]:
    """Builtins with which a stage imports this program's blocks. A process may hold several programs at once."""
    module = SimpleNamespace(**blocks)

    def import_module(name: str, *args: Any, **kwargs: Any) -> Any:
        return module if name == BLOCKS_MODULE else __import__(name, *args, **kwargs)

    return vars(builtins) | {"__import__": import_module}


def _execute(source: str, name: str, folder: str | None, scope: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Code that has been exported bears its file's path, which is how a debugger matches a breakpoint to it."""
    filename = f"<pipecompile {hashlib.sha256(source.encode()).hexdigest()[:8]}>/{name}"
    with suppress(OSError):
        if folder is not None and Path(folder, name).read_bytes() == source.encode():
            filename = str(Path(folder, name))
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = dict(scope or {})
    exec(compile(source, filename, "exec"), namespace)
    return namespace
