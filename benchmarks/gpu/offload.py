"""Time a step with its activations held, offloaded and recomputed, on one rank.

Offload is free only while a layer's copy is shorter than its work, so the cost falls as width and length grow.
"""

import math
import statistics

import torch

import pipecompile
from benchmarks.gpu.one_rank import GIB, become_the_rank, check_peak, clock, planned_figures, release_memory
from tests.support.transformer import Transformer

BLOCKS, VOCABULARY, MICROBATCHES = 2, 1024, 8
WARM_UP_STEPS, TIMED_STEPS = 2, 5


def run(args, results):
    become_the_rank()
    usual, dtype = (4096, torch.bfloat16) if args.device == "cuda" else (128, torch.float32)
    width, length = args.width or usual, args.length or usual
    with torch.device(args.device):
        model = Transformer(BLOCKS, width, width // 128, VOCABULARY).to(dtype).cpu()
    batch = torch.randint(VOCABULARY, (2, MICROBATCHES, length))

    plain = None
    for way in ("plain", "offload", "recompute"):
        with results.attempt(way):
            release_memory(args.device)
            figures = measure(model, batch, way, args.device)
            results.figures(way, width=width, length=length, **figures)
            if args.device == "cuda":
                check_peak(results, way, figures["peak_gib"], figures["planned_peak_gib"])
            if way == "plain":
                plain = figures
            elif plain is not None:
                is_same = all(math.isclose(figures[key], plain[key], rel_tol=1e-3) for key in ("loss", "gradient_norm"))
                results.check(f"{way}, loss and gradient", is_same, "they differ from the plain step's")
                ratio = figures["peak_gib"] / plain["peak_gib"]
                results.check(f"{way}, peak against plain", ratio < 1, "it saves no memory", ratio=ratio)


def measure(model, batch, way, device):
    options = {"offload": way == "offload", "recompute": way == "recompute", "optimizer_bytes": 0}
    with pipecompile.compile(model, 1, microbatches=MICROBATCHES, schedule="gpipe", device=device, **options) as pipe:
        times = []
        for _ in range(WARM_UP_STEPS + TIMED_STEPS):
            start = clock(device)
            loss = pipe.step(*batch)
            times.append(clock(device) - start)
        return {
            "seconds": statistics.median(times[WARM_UP_STEPS:]),
            "planned_seconds": pipe.plan.step_time,
            "loss": loss.item(),
            "gradient_norm": pipe.clip_grad_norm_(math.inf).item(),
            "peak_gib": pipe.profile(*batch).peak_memory[0] / GIB,
            **planned_figures(pipe.plan),
        }
