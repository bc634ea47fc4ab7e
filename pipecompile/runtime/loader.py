"""Turn generated source into functions whose tracebacks show that source."""

from __future__ import annotations

import hashlib
import linecache
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipecompile.ir.program import Payload, Program


class LoadedProgram:
    def __init__(self, program: Program, constants: Mapping[str, Tensor]) -> None:
        self.program, self.constants = program, constants
        self.step = _execute(program.code, f"rank_{program.rank}.py")["step"]
        self.stages = {index: _execute(code, f"stage_{index}.py") for index, code in program.stage_code.items()}
        shapes = {payload.shape for channel in program.channels.values() for payload in channel.payloads}
        self._shapes = {shape: compile(shape, "<shape>", "eval") for shape in shapes}

    def shape(self, payload: Payload, sizes: Mapping[str, int]) -> list[int]:
        return eval(self._shapes[payload.shape], {"math": math, "torch": torch}, sizes)


def _execute(source: str, name: str) -> dict[str, Any]:
    filename = f"<pipecompile {hashlib.sha256(source.encode()).hexdigest()[:8]}>/{name}"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), namespace)
    return namespace
