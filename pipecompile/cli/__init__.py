"""The `pipecompile` command: plan a model's pipeline without its weights, and write it down for review."""

from __future__ import annotations

import gc
import json
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from pipecompile.api import compile
from pipecompile.cli.arguments import parser
from pipecompile.cli.models import compile_arguments
from pipecompile.cli.status import showing_steps, steps
from pipecompile.codegen.text import printable
from pipecompile.errors import PipeCompileError
from pipecompile.pipeline import Pipeline
from pipecompile.utils.collector import without_gc
from pipecompile.utils.files import check_replaceable, checked_path

MISTAKE, INTERRUPTED = 2, 130
"""Exit statuses."""

_PASSED_ON = ("microbatches", "schedule", "stages_per_gpu", "split_at", "recompute", "offload", "hardware")
_IN_FLAGS: dict[str, Any] = {
    rf"\b(gpus|{'|'.join(_PASSED_ON)})=": lambda match: f"--{match[1].replace('_', '-')} ",
    r"\bRaise gpus\b": "Raise --gpus",
    r"\bmemory_limit\b": "--memory",
    r"\bsplit_at\b": "--split-at",
    r"Give it one: pipecompile\.compile.*": "Name a file.py:function that returns (model, inputs).",
}
"""The library's messages name its options, and the command's users have flags."""


def main(arguments: Sequence[str] | None = None) -> int:
    options, stdout = parser().parse_args(arguments), sys.stdout
    try:
        # What the model prints must not spoil the JSON.
        with redirect_stdout(sys.stderr), warnings.catch_warnings(), showing_steps(), without_gc():
            warnings.showwarning = lambda message, *place, **more: _say("warning", message)
            if options.out is not None:
                check_replaceable(checked_path(options.out, "folder"), ["plan.json", "report.html"])
            pipe = _planned(options)
            print(json.dumps(pipe.report_data(), indent=1) if options.json else pipe.report(), file=stdout, flush=True)
            if options.out is not None:
                _write(pipe, checked_path(options.out, "folder"), options)
            if arguments is None:  # the process is about to end, and collecting its graphs would take seconds
                gc.freeze()
    except (PipeCompileError, ValueError, TypeError, OSError) as error:
        _say("error", error)
        return MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _planned(options: Namespace) -> Pipeline:
    flags = {
        name: getattr(options, name)
        for name in (*_PASSED_ON, "memory_limit", "optimizer_bytes", "replicas", "split_layers")
    }
    if options.hardware is not None:
        flags["device"] = "cpu"  # nothing is timed or run, so this machine's devices do not matter
    steps.info("building %s", printable(options.model))
    given = compile_arguments(options.model, options.batch, options.length, options.dtype, options.meta)
    chosen = {name: flag for name, flag in flags.items() if flag is not None}
    pipe = compile(**given | chosen | {"gpus": options.gpus})
    if given.get("example_inputs") is None:
        pipe.guess_inputs(options.batch, options.length)
    return pipe


def _write(pipe: Pipeline, folder: Path, options: Namespace) -> None:
    """The slow part comes last, so that the rest is there if it is interrupted."""
    steps.info("writing the plan, the code and the report")
    pipe.export_code(folder)
    pipe.export_report(folder / "report.html")
    if options.ir:
        steps.info("tracing again, to write the graphs after each pass")
        pipe.export_ir(folder / "ir")
    if options.onnx:
        steps.info("exporting the ONNX stages")
        pipe.export_onnx(folder, weights=False)
    written = "the plan, the code, the ONNX stages" if options.onnx else "the plan, the code"
    print(f"pipecompile: wrote {written} and report.html to {folder}")


def _say(kind: str, message: object) -> None:
    text = " ".join(str(message).split())
    for option, flag in _IN_FLAGS.items():
        text = re.sub(option, flag, text)
    print(f"pipecompile: {kind}: {printable(text)}", file=sys.stderr)
