"""The published settings in fixtures/published_plans, as tables of layers."""

import json
from pathlib import Path

from pipecompile import Hardware, LayerCost

FOLDER = Path(__file__).parents[1] / "fixtures" / "published_plans"
ZERO_BUBBLE = json.loads((FOLDER / "zero_bubble.json").read_text())["settings"]
ADAPTIS = json.loads((FOLDER / "adaptis.json").read_text())
PIPEOFFLOAD = json.loads((FOLDER / "pipeoffload.json").read_text())["cases"]

# Layers and ranks of each family's three sizes, and for Nemotron-H how often a layer is attention.
SIZES = {
    "GEMMA": [(32, 4), (64, 8), (128, 16)],
    "DEEPSEEK": [(16, 4), (32, 8), (64, 8)],
    "NEMOTRONH": [(28, 4, 3), (56, 8, 6), (112, 8, 12)],
}


def equal_layers(setting, per_rank):
    """The arguments of `plan_layers` for a zero-bubble setting, with each rank's cost divided among its layers."""
    costs = [setting[key] / per_rank for key in ("T_F", "T_B", "T_W", "mem_after_F", "mem_after_B")]
    return {
        "layers": [LayerCost(*costs)] * (per_rank * setting["p"]),
        "gpus": setting["p"],
        "microbatches": setting["m"],
        "hardware": Hardware(link_latency=setting["T_comm"]),
    }


def worked_case():
    case = ADAPTIS["worked_case"]
    layers = [LayerCost(*case["FBW"][letter]) for letter in case["layers"]]
    return {"layers": layers, "gpus": case["p"], "microbatches": case["m"]}


def nine_models():
    """Names, and the arguments of `plan_layers` at four micro-batches per rank.

    The profiles give no memory, so every layer holds 2 from F to B and 1 from B to W.
    """
    for family, sizes in SIZES.items():
        profiles = [profile for profile in ADAPTIS["costs"] if profile["family"] == family]
        for (count, ranks, *every), profile in zip(sizes, profiles, strict=True):
            if family == "DEEPSEEK":
                kinds = ["dense" if layer < count // ranks - 1 else "moe" for layer in range(count)]
            elif family == "NEMOTRONH":
                kinds = ["mamba" if (layer + 1) % every[0] else "attention" for layer in range(count)]
            else:
                kinds = ["dense"] * count
            layers = [LayerCost(*profile["FBW"][kind], saved_bytes=2, kept_bytes=1) for kind in [*kinds, "head"]]
            yield f"{family.lower()}-{count}", {"layers": layers, "gpus": ranks, "microbatches": 4 * ranks}


def lower_bound(layers, gpus, microbatches):
    """No plan beats an even share of the work, nor the head's work with the way to it and back."""
    *body, head = layers
    there, back = sum(layer.forward for layer in body), sum(layer.backward_input for layer in body)
    return max(
        microbatches * sum(layer.time for layer in layers) / gpus,
        there + back + microbatches * (head.forward + head.backward_input),
        there + microbatches * head.time,
    )


def offload_case(case, k=None):
    """The arguments of `plan_layers` for a PipeOffload case. A stage holds 1 from F to W, and a copy takes 3k/2."""
    arguments = {"layers": [LayerCost(1, 1, 1, saved_bytes=1, kept_bytes=1)] * (case["d"] * case["v"])}
    arguments |= {"gpus": case["d"], "microbatches": case["m"]}
    return arguments if k is None else arguments | {"hardware": Hardware(host_bandwidth=2 / (3 * k))}
