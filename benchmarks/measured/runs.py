"""From a published run to a stock model and the arguments of `compile`."""

import math
from itertools import accumulate

import torch
import transformers

GPUS = {"A100": "a100", "A100-SXM": "a100", "H100": "h100", "H100-SXM": "h100", "B200-SXM": "b200"}
SCHEDULES = {"none": "1f1b", "1f1b": "1f1b", "interleaved_1f1b": "interleaved", "zb1p": "zero_bubble", "zbv": "zbv"}
GPT_2_VOCABULARY = 50257

OWN_RUN = {
    **{"id": "llama-3.2-1b", "dataset": "ours", "gpu": "H100", "step_seconds": 0.165, "has_master_weights": False},
    **{"family": "llama", "layers": 16, "hidden": 2048, "ffn": 8192, "heads": 32, "kv_heads": 8, "head_dim": 64},
    **{"vocab": 128256, "tied_embeddings": True, "precision": "bf16", "seq_len": 2048, "global_batch": 4},
    **{"gpus": 1, "pp": 1, "vpp": 1, "dp": 1, "microbatches": 1, "schedule": "none", "layer_split": None},
    **{"recompute": "none"},
}
"""pipecompile itself with Inductor, from docs/performance.md. It joins the fit, but not the published runs' mean."""


def why_left_out(run):
    """None if `compile` can express the run."""
    if any((run[degree] or 1) > 1 for degree in ("tp", "cp", "ep")):
        return "tensor, context or expert parallelism"
    if (run["zero_stage"] or 0) > 1:
        return "weights or gradients sharded across replicas (FSDP)"
    if run["schedule"] == "zb2p":
        return "ZB-2p, which is not one of our schedules, and fills its bubbles with the next step"
    if "OUTLIER" in (run["notes"] or ""):
        return "marked as an outlier"
    known = {"gpu": GPUS, "schedule": SCHEDULES, "family": ("gpt", "llama"), "recompute": ("none", "full")}
    known |= {"precision": ("fp16", "bf16"), "outcome": ("ok",)}
    for field, values in known.items():
        if run[field] not in values:
            return f"{field} is {run[field]}"
    return None


def stock_model(run):
    """On the meta device, with no dropout and the exact GELU."""
    shared = {"vocab_size": run["vocab"] or GPT_2_VOCABULARY, "use_cache": False}
    shared |= {"hidden_size": run["hidden"], "num_hidden_layers": run["layers"], "num_attention_heads": run["heads"]}
    shared |= {"max_position_embeddings": run["seq_len"], "tie_word_embeddings": run["tied_embeddings"] is not False}
    if run["family"] == "gpt":
        dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = transformers.GPT2Config(n_inner=run["ffn"], activation_function="gelu", **dropouts, **shared)
    else:
        heads = {"num_key_value_heads": run["kv_heads"], "head_dim": run["head_dim"]}
        config = transformers.LlamaConfig(intermediate_size=run["ffn"], **heads, **shared)
    dtype = torch.float16 if run["precision"] == "fp16" else torch.bfloat16
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def compile_options(run):
    tokens = torch.ones(run["global_batch"], run["seq_len"], dtype=torch.long)
    has_masters = run.get("has_master_weights", True)
    layers, norm = ("transformer.h", "transformer.ln_f") if run["family"] == "gpt" else ("model.layers", "model.norm")
    return {
        "gpus": run["gpus"],
        "example_inputs": {"input_ids": tokens, "labels": tokens},
        "hardware": GPUS[run["gpu"]],
        "backend": "inductor",
        "master_weights": has_masters,
        "optimizer_bytes": 8 if has_masters else 4,
        "replicas": run["dp"],
        "microbatches": run["microbatches"],
        "schedule": SCHEDULES[run["schedule"]],
        "stages_per_gpu": run["vpp"] if run["schedule"] == "interleaved_1f1b" else None,
        "split_at": [f"{layers}.{layer}" if layer < run["layers"] else norm for layer in first_layers(run)],
        "split_layers": False,
        "recompute": run["recompute"] == "full",
        "offload": False,
        "memory_limit": "1000GiB",  # the run did fit, whatever our own gradients and activations would take
    }


def first_layers(run):
    """Of each stage but the first. A stage that begins after the last layer holds only the head."""
    stages, split = run["pp"] * run["vpp"], run["layer_split"] or "equal"
    if split.startswith("nanotron"):
        return _balanced_by_weights(run, stages)
    if split.startswith("(layers+2)"):  # the embedding and the head each count as a layer
        return [stage * (run["layers"] + 2) // stages - 1 for stage in range(1, stages)]
    return [math.ceil(stage * run["layers"] / stages) for stage in range(1, stages)]


def _balanced_by_weights(run, stages):
    """As nanotron does: a stage ends with the layer that takes it past its share."""
    per_layer = 4 * run["heads"] * run["head_dim"] + 3 * run["ffn"]
    totals = list(accumulate([per_layer] * run["layers"] + [run["vocab"]]))
    firsts = []
    for layer, total in enumerate(totals[:-1]):
        if total > totals[-1] * (len(firsts) + 1) / stages:
            firsts.append(layer + 1)
    return firsts
