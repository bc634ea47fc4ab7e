"""The command's flags. What can be checked without the model is checked here, before it is built."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from pipecompile.codegen.text import printable
from pipecompile.compiler.hardware_files import named_hardware
from pipecompile.compiler.strategy import USUAL_MICROBATCHES_PER_RANK
from pipecompile.ir.costs import PRESETS, Hardware
from pipecompile.ir.plan import MAX_LAYERS, MAX_MICROBATCHES, MAX_RANKS
from pipecompile.planner.schedules import SCHEDULES
from pipecompile.utils.quantities import parse_bytes

MAX_ROWS, MAX_LENGTH, MAX_TOKENS = 2**18, 2**21, 2**27
MAX_LORA_RANK = 2**14

PASSED_ON = (
    *("gpus", "replicas", "hardware", "memory_limit"),
    *("autocast", "master_weights", "grad_dtype", "optimizer_bytes", "backend"),
    *("schedule", "microbatches", "stages_per_gpu", "split_at", "recompute", "offload", "split_layers"),
)
"""The options of `compile` that have a flag."""

_HARDWARE_HELP = f"{', '.join(PRESETS)}, or a JSON or TOML file (default: time the operators on this machine)"
_SWITCH = {"auto": "auto", "on": True, "off": False}
_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPES = {"float32": torch.float32, **_HALVES}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sentence = message if message.endswith("?") else f"{message}."
        self.exit(2, f"pipecompile: error: {printable(sentence)} See `{self.prog} --help`.\n")


def parse(arguments: Sequence[str] | None) -> Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    rows = options.batch or USUAL_MICROBATCHES_PER_RANK * options.gpus
    if rows * (options.length or 1) > MAX_TOKENS:
        parser.error(f"--batch {rows} times --length {options.length} is over the limit of {MAX_TOKENS:,} tokens")
    return options


def _parser() -> ArgumentParser:
    root = _Parser(prog="pipecompile", description="A pipeline-parallel compiler for unmodified PyTorch models.")
    plan = root.add_subparsers(dest="command", required=True, metavar="COMMAND").add_parser(
        "plan",
        help="plan a model's pipeline and print the report",
        description="Plan a model's pipeline and print the report. It loads no weights and needs no GPU.",
        epilog="example: pipecompile plan openai-community/gpt2 --gpus 4 --hardware h100 --batch 64 --length 1024",
        allow_abbrev=False,
    )
    add = plan.add_argument_group("the model and its batch").add_argument
    add("model", metavar="MODEL", help="a hub name, a folder or its config.json, or file.py:function")
    add("--batch", type=_count(MAX_ROWS), metavar="N", help="rows in the whole batch (default: 4 per GPU)")
    add("--length", type=_count(MAX_LENGTH), metavar="N", help="tokens in a row (default: 128)")
    add("--dtype", **_one_of(_DTYPES), help="of the weights (default: the model's own)")
    add("--no-meta", dest="meta", action="store_false", help="build the model with real tensors, if it needs them")

    add = plan.add_argument_group("the training").add_argument
    add("--lora", type=_count(MAX_LORA_RANK), metavar="RANK", help="train only PEFT's adapters on the linear layers")
    add("--autocast", **_one_of(_HALVES), nargs="?", const="bfloat16", help="mixed precision (alone: bfloat16)")
    add("--master-weights", action="store_true", default=None, help="step a float32 copy of each 16-bit weight")
    add("--grad-dtype", **_one_of({"auto": "auto", **_DTYPES}), help="what the gradients of 16-bit weights add up in")
    add("--optimizer-bytes", type=float, metavar="N", help="of state per trainable parameter (default: 8)")
    add("--backend", choices=("eager", "inductor"), help="inductor fuses kernels (default: eager)")

    add = plan.add_argument_group("the machine").add_argument
    add("--gpus", type=_count(MAX_RANKS), required=True, metavar="N", help="the number of ranks")
    add(
        "--replicas",
        type=_replicas,
        metavar="{N,auto}",
        help="data-parallel pipelines that share the ranks (default: 1)",
    )
    add("--hardware", type=_hardware, metavar="NAME|FILE", help=_HARDWARE_HELP)
    add("--memory", dest="memory_limit", type=_size, metavar="SIZE", help="per rank, as in 40GiB (default: all)")

    add = plan.add_argument_group("the plan, which by default is searched for").add_argument
    add("--schedule", choices=("auto", *SCHEDULES), metavar="NAME", help=f"auto, {', '.join(SCHEDULES)}")
    add("--microbatches", type=_count(MAX_MICROBATCHES), metavar="N", help="parts of the batch")
    add("--stages-per-gpu", type=_count(MAX_LAYERS), metavar="N", help="for the schedules that loop")
    add("--split-at", action="append", metavar="MODULE", help="a stage begins at it; may be repeated")
    add("--recompute", **_one_of(_SWITCH), help="compute activations again, instead of holding them")
    add("--offload", **_one_of(_SWITCH), help="offload activations to host memory")
    add("--split-layers", **_one_of(_SWITCH), help="shard layers that are too large for one stage")

    add = plan.add_argument_group("the output").add_argument
    add("--json", action="store_true", help="print the report as JSON")
    add("--out", metavar="DIR", help="write the plan, the code, the ONNX stages and report.html there")
    add("--no-onnx", dest="onnx", action="store_false", help="with --out: skip ONNX")
    add("--ir", action="store_true", help="with --out: also write the graphs after each pass")
    return root


def _count(most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or not 1 <= float(text) <= most:
            raise ArgumentTypeError(f"{text!r:.40} is not a whole number from 1 to {most:,}")
        return int(text)

    return count


def _replicas(text: str) -> int | str:
    try:
        return text if text == "auto" else _count(MAX_RANKS)(text)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{error}, or auto") from None


def _hardware(text: str) -> Hardware:
    try:
        return named_hardware(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error).removeprefix("hardware=")) from None


def _size(text: str) -> float:
    try:
        return parse_bytes(text, "size")
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a size such as 40GiB, 40GB or 512MiB") from None


def _one_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for a flag whose words stand for these values."""

    def value(text: str) -> Any:
        if text not in values:
            raise ArgumentTypeError(f"{text!r} is not one of {', '.join(values)}")
        return values[text]

    return {"type": value, "metavar": f"{{{','.join(values)}}}"}
