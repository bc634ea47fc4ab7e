"""The command line, which each part's process reads again."""

import ast
from pathlib import Path

from benchmarks import gpu
from benchmarks.parts import parser_for

PARTS = ("tests", "nccl", "llama", "offload", "pipelining")
"""The most valuable first. Each is a module with a function `run(args, results)`."""
RECIPES = ("bf16", "autocast", "master")
CONTENDERS = ("eager", "ours", "compile")


def read_arguments(words):
    parser = parser_for(gpu.__doc__, PARTS)
    parser.prog = "python -m benchmarks.gpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default="gpu-results.jsonl", help="gets a line of JSON for each result")
    parser.add_argument("--limit", type=positive, default=300, metavar="SECONDS", help="for each part")
    parser.add_argument("--length", type=positive, help="tokens in a row, for llama and offload")

    tests = parser.add_argument_group("tests")
    tests.add_argument("-k", dest="keywords", metavar="EXPRESSION", help="only the tests that match, as in pytest")

    llama = parser.add_argument_group("llama")
    llama.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    llama.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    llama.add_argument("--rows", type=positive, default=4)
    llama.add_argument("--batch", choices=["full", "padded", "packed"], default="full", help="the kind of rows")
    llama.add_argument("--fused", action="store_true", help="give every contender AdamW's fused kernel")
    llama.add_argument("--kernels", action="store_true", help="print torch.profiler's table of one iteration")
    llama.add_argument(
        "--options",
        nargs="+",
        type=option,
        default=[],
        metavar="NAME=VALUE",
        help="for pipecompile.compile, as in microbatches=2 backend=inductor grad_dtype=torch.bfloat16",
    )

    offload = parser.add_argument_group("offload")
    offload.add_argument("--width", type=positive, help="a multiple of 128")
    return parser.parse_args(words)


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def option(text):
    name, value = text.split("=", 1)
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value
