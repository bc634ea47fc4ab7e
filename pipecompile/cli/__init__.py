"""The `pipecompile` command: plan a model's pipeline without its weights, and write it down for review."""

from __future__ import annotations

import gc
import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import cast

from torch import nn

from pipecompile.api import compile
from pipecompile.cli.arguments import PASSED_ON, parse
from pipecompile.cli.messages import in_flags, say, warnings_at_end
from pipecompile.cli.models import compile_arguments
from pipecompile.cli.status import showing_steps, steps
from pipecompile.codegen.text import printable
from pipecompile.errors import PipeCompileError, warn
from pipecompile.export.report.terminal import Report
from pipecompile.ir.dtypes import is_half
from pipecompile.pipeline import Pipeline
from pipecompile.utils.collector import without_gc
from pipecompile.utils.files import check_replaceable, checked_path

MISTAKE, INTERRUPTED = 2, 130
"""Exit statuses."""


def main(arguments: Sequence[str] | None = None) -> int:
    options, stdout = parse(arguments), sys.stdout
    try:
        # What the model prints must not spoil the JSON.
        with redirect_stdout(sys.stderr), warnings_at_end() as printed, showing_steps(), without_gc():
            if options.out is not None:
                check_replaceable(checked_path(options.out, "folder"), ["plan.json", "report.html"])
            pipe = _planned(options)
            if options.json:
                print(json.dumps(pipe.report_data(), indent=1), file=stdout, flush=True)
            else:
                printed.append(cast(Report, pipe.report()).reworded(in_flags))
                print(*printed, file=stdout, flush=True)
            if options.out is not None:
                _write(pipe, checked_path(options.out, "folder"), options)
            if arguments is None:  # the process is about to end, and collecting its graphs would take seconds
                gc.freeze()
    except (PipeCompileError, ValueError, TypeError, OSError) as error:
        say("error", error)
        return MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _planned(options: Namespace) -> Pipeline:
    chosen = {name: getattr(options, name) for name in PASSED_ON if getattr(options, name) is not None}
    if options.hardware is not None:
        chosen["device"] = "cpu"  # nothing is timed or run, so this machine's devices do not matter
        if not (options.hardware.flops or options.hardware.float32_flops):
            warn("the hardware file has no preset and no flops, so the times are those of a typical GPU.")
    steps.info("building %s", printable(options.model))
    given = compile_arguments(options.model, options.batch, options.length, options.dtype, options.lora, options.meta)
    _warn_of_idle_flags(given["model"], options)
    pipe = compile(**given | chosen)
    if given.get("example_inputs") is None:
        pipe.guess_inputs(options.batch, options.length)
    return pipe


def _warn_of_idle_flags(model: nn.Module, options: Namespace) -> None:
    if options.out is None and options.ir:
        warn("--ir does nothing without --out.")
    if any(parameter.requires_grad and is_half(parameter.dtype) for parameter in model.parameters()):
        return
    hint = "PEFT keeps its adapters in float32" if options.lora else "for bfloat16 weights add --dtype bfloat16"
    for flag, value in (("--master-weights", options.master_weights), ("--grad-dtype", options.grad_dtype)):
        if value not in (None, "auto"):
            warn(f"{flag} does nothing, because no trained weight has 16 bits; {hint}.")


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
