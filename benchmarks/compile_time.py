"""Time `pipecompile.compile` on SmolLM2-135M, each time in a new process with empty caches.

    python -m benchmarks.compile_time [cold] [installed] [depth]

cold       The published model on 2 and on 4 ranks, with example_inputs and default options. It is downloaded once.
installed  The same, but numba keeps the simulator that it compiled at the first use after installing.
depth      The same architecture with 12 and with 120 layers, on the meta device.

Importing the libraries and loading the model are not counted.
"""

import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.parts import run_parts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, LENGTH = 8, 128
MOST_SECONDS, MOST_GROWTH = 20, 12


def compile_once(ranks, layers, caches, keeps_simulator):
    if not keeps_simulator:
        os.environ["NUMBA_CACHE_DIR"] = caches
    import torch
    import transformers

    import pipecompile

    if layers is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    else:
        config = transformers.AutoConfig.from_pretrained(MODEL, num_hidden_layers=layers)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tokens = torch.randint(model.config.vocab_size, (ROWS, LENGTH))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    os.environ["XDG_CACHE_HOME"] = caches  # only now, since the download is kept there too

    start, cpu_start = time.perf_counter(), time.process_time()
    pipecompile.compile(model.train(), ranks, example_inputs=inputs)
    return time.perf_counter() - start, time.process_time() - cpu_start


def seconds(ranks, layers=None, keeps_simulator=False):
    with tempfile.TemporaryDirectory() as caches, ProcessPoolExecutor(1, get_context("spawn")) as process:
        wall, cpu = process.submit(compile_once, ranks, layers, caches, keeps_simulator).result()
    case = f"{ranks} ranks, {layers} layers" if layers else f"{ranks} ranks"
    print(f"{case}: {wall:.1f} s ({cpu:.1f} s of CPU time)", flush=True)
    return wall


def cold():
    return max(seconds(ranks) for ranks in (2, 4)) < MOST_SECONDS


def installed():
    return max(seconds(ranks, keeps_simulator=True) for ranks in (2, 4)) < MOST_SECONDS


def depth():
    shallow, deep = seconds(4, 12), seconds(4, 120)
    print(f"ten times the layers take {deep / shallow:.1f} times as long (target at most {MOST_GROWTH})")
    return deep / shallow <= MOST_GROWTH


if __name__ == "__main__":
    run_parts(__doc__, [cold, installed, depth])
