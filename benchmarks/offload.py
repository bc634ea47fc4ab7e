"""Time a step with its activations held, offloaded and recomputed, on one rank.

    python -m benchmarks.offload [--device cuda] [--width 4096] [--length 4096]

Offload is free only while a layer's copy is shorter than its work, so the cost falls as width and length grow.
"""

import argparse
import statistics
import time

import torch

import pipecompile
from benchmarks.transformer import Transformer

GIB = 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--width", type=int)
    parser.add_argument("--length", type=int)
    args = parser.parse_args()
    usual, dtype = (4096, torch.bfloat16) if args.device == "cuda" else (256, torch.float32)
    width, length = args.width or usual, args.length or usual
    with torch.device(args.device):
        model = Transformer(2, width, width // 128, 1024).to("cpu", dtype)
    batch = torch.randint(1024, (2, 8, length))

    print(f"2 blocks of width {width} in {dtype}, 8 micro-batches of {length} tokens under gpipe, on {args.device}")
    print(f"{'':10}{'seconds':>9}{'simulated':>11}{'peak GiB':>10}{'planned':>9}{'loss':>10}")
    for name in ("plain", "offload", "recompute"):
        options = {"offload": name == "offload", "recompute": name == "recompute", "optimizer_bytes": 0}
        with pipecompile.compile(model, 1, microbatches=8, schedule="gpipe", device=args.device, **options) as pipe:
            times = []
            for _ in range(7):
                start = time.perf_counter()
                loss = pipe.step(*batch)
                times.append(time.perf_counter() - start)
            peak, plan = pipe.profile(*batch).peak_memory[0], pipe.plan
        figures = statistics.median(times[2:]), plan.step_time, peak / GIB, plan.peak_memory[0] / GIB, loss
        print(f"{name:10}" + "{:9.3f}{:11.3f}{:10.2f}{:9.2f}{:10.5f}".format(*figures), flush=True)


if __name__ == "__main__":
    main()
