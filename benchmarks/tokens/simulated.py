"""Plan Llama-3-8B on one long row for 8 H100s, and find how long the ranks are idle."""

import time

import torch
import transformers

import pipecompile
from pipecompile.ir.plan import HOST_ACTIONS

GPUS, TARGET = 8, 0.2


def llama_3_8b():
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        use_cache=False,
    )
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def simulated(args):
    model, start = llama_3_8b(), time.process_time()
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, args.simulated_length), generator=generator)
    inputs = {"input_ids": tokens, "labels": tokens}
    try:
        plan = pipecompile.compile(model, GPUS, example_inputs=inputs, hardware="h100", device="cuda").plan
    except pipecompile.PlanError as error:
        print(f"No plan: {error}", flush=True)
        return False

    def share(events):
        return sum(event.end - event.start for event in events) / (GPUS * plan.step_time)

    idle = 1 - share(event for event in plan.timeline if event.kind not in HOST_ACTIONS)
    recomputing = share(event for event in plan.timeline if event.kind == "R")
    print(
        f"Llama-3-8B, one row of {args.simulated_length}, {GPUS} H100s (simulated): the ranks are idle for {idle:.1%} "
        f"of the step; the target is under {TARGET:.0%}\n"
        f"    {plan.step_time:.2f} s per step, {recomputing:.1%} of it recomputation; "
        f"{max(plan.peak_memory) / 2**30:.1f} GiB; {len(plan.stages)} stages and {plan.microbatches} micro-batches; "
        f"compiled in {time.process_time() - start:.0f} s of CPU time",
        flush=True,
    )
    return idle < TARGET
