"""Size two clusters from the command line, each in a new process. All figures but the planning time are simulated.

    python -m benchmarks.sizing [h100s] [rtx4090s]

h100s     Llama-3-70B on 64 H100s with replicas="auto", for 512 rows of 8,192 tokens.
rtx4090s  A full fine-tune of Llama-3-8B on eight RTX 4090s, for 64 rows of 2,048 tokens.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.parts import run_parts

LLAMA_3 = {"model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256, "num_key_value_heads": 8}
LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_3_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
MOST_SECONDS, LEAST_TOKENS, MOST_HOST_GIB = 120, 800, 200


def planned(shape, flags):
    """The report's data, and the seconds that the command took."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_3 | shape | {"max_position_embeddings": 8192}))
        command = [sys.executable, "-m", "pipecompile", "plan", folder, "--master-weights", "--json", *flags.split()]
        start = time.perf_counter()
        report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    seconds = time.perf_counter() - start
    print(
        f"{report['replicas']} x {report['depth']} ranks, planned in {seconds:.0f} s: "
        f"{report['iteration_time']:.1f} s an iteration, {report['tokens_per_second_per_gpu']:,.0f} tokens a second "
        f"per GPU, MFU {report['mfu']:.1%}, peak {report['peak_memory'] / 2**30:.1f} GiB, "
        f"{report['host_memory'] / 2**30:.0f} GiB on the host",
        *report["advice"],
        flush=True,
    )
    return report, seconds


def h100s():
    flags = "--gpus 64 --hardware h100 --replicas auto --backend inductor --batch 512 --length 8192"
    report, seconds = planned(LLAMA_3_70B, flags)
    is_fast = report["tokens_per_second_per_gpu"] >= LEAST_TOKENS
    return is_fast and seconds < MOST_SECONDS and report["host_memory"] <= MOST_HOST_GIB * 2**30


def rtx4090s():
    report, _ = planned(LLAMA_3_8B, "--gpus 8 --hardware rtx4090 --batch 64 --length 2048")
    return not report["advice"]


if __name__ == "__main__":
    run_parts(__doc__, [h100s, rtx4090s])
