"""Time steps whose loss couples the rows of the batch, against no pipeline at all; or plan a large model with one.

    python -m benchmarks.coupled_losses
    python -m benchmarks.coupled_losses --qwen3 [exact] [per_microbatch] [none] [--mask] [--rows 64]

CLIP and a Mixtral with its balance loss run as eight micro-batches, on one-thread ranks under torchrun. The contenders
take turns of two steps, and each figure is the median of the second steps. Each pipeline must give eager's gradients.

    ideal           Each rank runs the whole eager model on its share of the micro-batches, and sends nothing.
    kept            The whole batch's loss, with every micro-batch's activations kept until its backward pass.
    second forward  The same with recompute=True, so that the stages keep only their inputs.
    per microbatch  coupled_losses="per_microbatch", which has the gradients of the ideal.

--qwen3 runs nothing. It plans Qwen3-30B-A3B in bfloat16 on the meta device, for 16 H100s and rows of 4,096 tokens.
"""

import argparse
import copy
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

import pipecompile
from benchmarks.contenders import (
    Ideal,
    Ours,
    Task,
    add_machine_options,
    check_machine,
    join_ranks,
    positive,
    say,
    take_turns,
    timed,
    torchrun,
)
from pipecompile.ir.plan import RECOMPUTE_ALL, RECOMPUTE_CHEAP
from tests.support.eager import assert_same_tensors, gradients_of

VOCAB, WIDTH = 1024, 384
BLOCKS = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": WIDTH // 64}
OPTIONS = {
    "kept": {"recompute": False, "offload": False},
    "second forward": {"recompute": True, "offload": False},
    "per microbatch": {"coupled_losses": "per_microbatch"},
}
TARGETS = {"kept": 0.7, "second forward": 0.7, "per microbatch": 0.9}
BALANCE_LOSSES = ("exact", "per_microbatch", "none")


class Clip(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        tower = BLOCKS | {"num_hidden_layers": layers // 2}
        text = tower | {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": VOCAB - 1}
        vision = tower | {"image_size": 112, "patch_size": 16}
        self.model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))

    def forward(self, tokens: Tensor, pixels: Tensor) -> Tensor:
        return self.model(input_ids=tokens, pixel_values=pixels, return_loss=True).loss


class Mixtral(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        sizes = BLOCKS | {"intermediate_size": 2 * WIDTH, "num_key_value_heads": 2, "num_local_experts": 4}
        config = transformers.MixtralConfig(
            **sizes, vocab_size=VOCAB, num_hidden_layers=layers, output_router_logits=True, router_aux_loss_coef=0.1
        )
        self.model = transformers.MixtralForCausalLM(config)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=labels, use_cache=False).loss


def captions_and_images() -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(VOCAB - 1, (48, 48), generator=generator)
    tokens[:, -1] = VOCAB - 1  # the end of the text
    return tokens, torch.randn(48, 3, 112, 112, generator=generator)


def tokens_and_labels() -> tuple[Tensor, Tensor]:
    tokens = torch.randint(VOCAB, (8, 256), generator=torch.Generator().manual_seed(1))
    return tokens, tokens.clone()


@dataclass(frozen=True)
class CoupledWorkload:
    model: Callable[[int], nn.Module]
    batch: Callable[[], tuple[Tensor, Tensor]]
    contenders: tuple[str, ...]
    microbatches: int = 8


WORKLOADS = {
    "clip": CoupledWorkload(Clip, captions_and_images, ("kept", "second forward")),
    "mixtral": CoupledWorkload(Mixtral, tokens_and_labels, tuple(OPTIONS)),
}


def timed_warm(contender, device):
    """A step that recomputes gives the heap back to the system, and the next contender would pay to map it again."""
    contender.step()
    return timed(contender, device)


def measure(name, device, args):
    """Print each contender's speed, and return the names of those that miss their targets."""
    workload = WORKLOADS[name]
    torch.manual_seed(0)
    task = Task(workload, workload.model(args.layers or 6), device)
    ideal = Ideal(task)
    ours = {who: Ours(task, args.ranks, **OPTIONS[who]) for who in workload.contenders}
    contenders = {"ideal": ideal} | ours
    seconds = take_turns({who: partial(timed_warm, each, device) for who, each in contenders.items()}, args.steps, 1)

    eager = copy.deepcopy(task.model).to(device)
    eager(*task.batch()).backward()
    say(f"{name:9}{'ideal':16}{seconds['ideal']:7.3f} s")
    missed = []
    for who, contender in ours.items():
        plan = contender.pipe.plan
        assert plan.microbatches == workload.microbatches
        assert_same_tensors(
            contender.gradients(), ideal.gradients() if who == "per microbatch" else gradients_of(eager)
        )
        contender.pipe.close()
        speed = seconds["ideal"] / seconds[who]
        say(
            f"{'':9}{who:16}{seconds[who]:7.3f} s  {speed:.2f} of ideal (target {TARGETS[who]}), "
            f"{len(plan.stages)} stages, {max(plan.peak_memory) / 2**20:.0f} MiB planned"
        )
        if speed < TARGETS[who]:
            missed.append(f"{name} {who}")
    return missed


def qwen3(layers, balance_loss):
    config = transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        output_router_logits=balance_loss,
        use_cache=False,
    )
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def plan_qwen3(args):
    tokens = torch.randint(151936, (args.rows, 4096), generator=torch.Generator().manual_seed(1))
    inputs = {"input_ids": tokens, "labels": tokens}
    if args.mask:
        inputs["attention_mask"] = torch.ones_like(tokens)
        inputs["attention_mask"][::2, -512:] = 0
    for name in args.qwen3 or BALANCE_LOSSES:
        options = {} if name == "none" else {"coupled_losses": name}
        model, start = qwen3(args.layers or 48, balance_loss=name != "none"), time.process_time()
        plan = pipecompile.compile(model, 16, example_inputs=inputs, hardware="h100", device="cuda", **options).plan
        print(f"{name}: {described(plan)}; compiled in {time.process_time() - start:.0f} s of CPU time", flush=True)


def described(plan):
    whole, cheap = (plan.recomputed.count(level) for level in (RECOMPUTE_ALL, RECOMPUTE_CHEAP))
    offloads = sum(event.kind == "offload" for event in plan.timeline) / (len(plan.stages) * plan.microbatches)
    return (
        f"{plan.step_time:.2f} s per step, {max(plan.peak_memory) / 2**30:.1f} GiB, {len(plan.stages)} stages, "
        f"{plan.microbatches} micro-batches; of {len(plan.layers)} units {whole} recomputed whole and {cheap} in part; "
        f"{offloads:.0%} of forward tasks offloaded"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_machine_options(parser)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=positive, default=5)
    parser.add_argument("--layers", type=positive, help="by default 6, and 48 for Qwen3")
    parser.add_argument("--qwen3", nargs="*", choices=BALANCE_LOSSES, help="plan it with these balance losses, or all")
    parser.add_argument("--rows", type=positive, default=64, help="of Qwen3's batch")
    parser.add_argument("--mask", action="store_true", help="give Qwen3 a padded batch with an attention mask")
    args = parser.parse_args()
    if args.qwen3 is not None:
        return plan_qwen3(args)
    check_machine(parser, args)
    if "RANK" not in os.environ:
        raise SystemExit(torchrun(args.ranks, sys.argv).wait())
    device = join_ranks(args.device)
    say(f"torch {torch.__version__}, {args.ranks} ranks on {device.type}, medians of {args.steps} steps")
    missed = [who for name in args.workloads for who in measure(name, device, args)]
    say(f"Missed: {', '.join(missed)}" if missed else "All targets are met, and the gradients are eager's.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
