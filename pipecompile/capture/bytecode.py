"""Read from a function's bytecode which names it uses."""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

from pipecompile.ir.graph import Origin

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_DESCRIBING = ("shape", "dtype", "ndim", "size")


class CodeNames(NamedTuple):
    """Those of a function and of the functions nested in it."""

    chains: frozenset[tuple[str, ...]]
    """Each global that it uses, with the attributes that it takes from that: `("F", "relu")`."""
    stored: frozenset[str]
    """The globals that it assigns."""
    read: frozenset[str]
    """Those of `mentioned` whose value it may use. A global that it only assigns or adds to is not among them."""
    imported: frozenset[str]
    mentioned: frozenset[str]
    """All globals, attributes, closure variables and strings."""

    @property
    def globals(self) -> set[str]:
        return {chain[0] for chain in self.chains}


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> CodeNames:
    chains: list[list[str]] = []
    stored, imported = set(), set()
    is_in_chain = False
    steps = list(dis.get_instructions(code))
    for step in steps:
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            chains.append([step.argval])
            is_in_chain = step.opname == "LOAD_GLOBAL"
        elif is_in_chain and step.opname in _LOADS_ATTRIBUTE:
            chains[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            is_in_chain = False
        if step.opname == "STORE_GLOBAL":
            stored.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            imported.add(step.argval)
    strings = [constant for constant in code.co_consts if isinstance(constant, str)]
    mentioned = frozenset((*code.co_names, *code.co_freevars, *strings))
    targets = {step.positions for step in steps if step.opname == "STORE_GLOBAL"}  # `calls += 1` loads at that place
    used = (step.argval for step in steps if isinstance(step.argval, str) and step.positions not in targets)
    read = mentioned - stored.difference(used)
    names = CodeNames(frozenset(map(tuple, chains)), frozenset(stored), read, frozenset(imported), mentioned)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names = CodeNames._make(outer | inner for outer, inner in zip(names, names_in(constant), strict=True))
    return names


def line_changing(path: str, codes: Iterable[CodeType]) -> Origin | None:
    """The line that most likely changes the state at a path such as "model.block.calls".

    That is the first to assign the last name of the path, or else to use it. Failing that, the name before is tried.
    """
    codes = list(codes)
    for name in reversed(path.split(".")):
        using = [code for code in codes if name in names_in(code).mentioned]
        uses = [(code, step) for code in using for step in dis.get_instructions(code) if step.argval == name]
        if uses:
            return _line_of(*min(uses, key=lambda use: not use[1].opname.startswith("STORE")))
    return None


def line_testing_identity(codes: Iterable[CodeType]) -> Origin | None:
    """The first line with an `is` whose right side is no constant such as None."""
    for code in codes:
        for before, step in pairwise(dis.get_instructions(code)):
            if step.opname == "IS_OP" and before.opname != "LOAD_CONST":
                return _line_of(code, step)
    return None


def line_with_local(name: str, codes: Iterable[CodeType]) -> Origin | None:
    """The last line that uses a local variable, in the first function that has one of this name."""
    for code in codes:
        if name in code.co_varnames and (uses := [step for step, names, _ in _local_reads(code) if name in names]):
            return _line_of(code, uses[-1])
    return None


def locals_used_after(code: CodeType, offset: int) -> set[str]:
    """The local variables that later instructions read, for more than an array's shape or dtype."""
    reads = [(step, names) for step, names, after in _local_reads(code) if after.argval not in _DESCRIBING]
    return {name for step, names in reads if step.offset > offset for name in names}


@lru_cache(maxsize=4096)
def handles_exceptions(code: CodeType) -> bool:
    """Whether it has an `except`, or uses `contextlib.suppress`. A `with` or a `finally` does not count."""
    steps = [step.opname for step in dis.get_instructions(code)] if code.co_exceptiontable else []
    is_bare = ("PUSH_EXC_INFO", "POP_TOP") in pairwise(steps)
    return is_bare or "CHECK_EXC_MATCH" in steps or "suppress" in code.co_names


def _local_reads(code: CodeType) -> Iterator[tuple[dis.Instruction, tuple[str, ...], dis.Instruction]]:
    """Each with its variables, of which Python 3.13 may name two, and with the next instruction."""
    for step, after in pairwise(dis.get_instructions(code)):
        if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
            yield step, step.argval if isinstance(step.argval, tuple) else (step.argval,), after


def _line_of(code: CodeType, step: dis.Instruction) -> Origin:
    line = step.positions.lineno if step.positions else None
    return Origin((), code.co_filename, line or code.co_firstlineno)
