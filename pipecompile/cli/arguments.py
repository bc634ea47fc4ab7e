"""The command's flags. What can be checked without the model is checked here, before it is built."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError
from typing import NoReturn

from pipecompile.codegen.text import printable
from pipecompile.ir.costs import PRESETS
from pipecompile.planner.schedules import SCHEDULES
from pipecompile.utils.quantities import parse_bytes

_SWITCH: dict[str, bool | str] = {"auto": "auto", "on": True, "off": False}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pipecompile: error: {printable(message)}. See `{self.prog} --help`.\n")


def parser() -> ArgumentParser:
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
    add("--batch", type=_count, metavar="N", help="rows in the whole batch (default: 4 per GPU)")
    add("--length", type=_count, metavar="N", help="tokens in a row (default: 128)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="of the weights (default: the model's own)")
    add("--no-meta", dest="meta", action="store_false", help="build the model with real tensors, if it needs them")

    add = plan.add_argument_group("the machine").add_argument
    add("--gpus", type=_count, required=True, metavar="N", help="the number of ranks")
    add("--replicas", type=_count, metavar="N", help="data-parallel pipelines that share the ranks (default: 1)")
    add("--hardware", type=str.lower, choices=PRESETS, help="default: time the operators on this machine")
    add("--memory", dest="memory_limit", type=_size, metavar="SIZE", help="per rank, as in 40GiB (default: all)")

    add = plan.add_argument_group("the plan, which by default is searched for").add_argument
    add("--schedule", choices=("auto", *SCHEDULES), metavar="NAME", help=f"auto, {', '.join(SCHEDULES)}")
    add("--microbatches", type=_count, metavar="N", help="parts of the batch")
    add("--stages-per-gpu", type=_count, metavar="N", help="for the schedules that loop")
    add("--split-at", action="append", metavar="MODULE", help="a stage begins at it; may be repeated")
    add("--recompute", type=_switch, metavar="{auto,on,off}", help="compute activations again, instead of holding them")
    add("--offload", type=_switch, metavar="{auto,on,off}", help="offload activations to host memory")
    add("--split-layers", type=_switch, metavar="{auto,on,off}", help="shard layers that are too large for one stage")
    add("--optimizer-bytes", type=float, metavar="N", help="of state per trainable parameter (default: 8)")

    add = plan.add_argument_group("the output").add_argument
    add("--json", action="store_true", help="print the report as JSON")
    add("--out", metavar="DIR", help="write the plan, the code, the ONNX stages and report.html there")
    add("--no-onnx", dest="onnx", action="store_false", help="with --out: skip ONNX")
    add("--ir", action="store_true", help="with --out: also write the graphs after each pass")
    return root


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _size(text: str) -> float:
    try:
        return parse_bytes(text, "size")
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a size such as 40GiB, 40GB or 512MiB") from None


def _switch(text: str) -> bool | str:
    if text not in _SWITCH:
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(_SWITCH)}")
    return _SWITCH[text]
