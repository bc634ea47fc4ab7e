"""The first step of the fit: each GPU's constants from published times of single kernels."""

import csv
import json
import math
import re
import statistics
from collections import defaultdict
from dataclasses import replace

from benchmarks.measured.least_squares import fitted
from pipecompile import Hardware
from pipecompile.costs.estimates import device_seconds
from pipecompile.costs.work import AttentionShape, Work
from pipecompile.ir.gpu_presets import ALIASES

STREAM_SHARE = 0.84
"""Of the data sheet's bandwidth, for a GPU without a measured copy. The measured ones reach 0.79 to 0.87."""
SUSTAINED_SHARE = 0.8
"""Of the rate of a product that is timed alone, before the GPU's power limit lowers its clock."""
KERNEL_SHARE = 0.85
"""Of a plain copy's bandwidth, for kernels that also broadcast, stride and reduce."""
LEAST_ROWS, MOST_SAMPLES = 512, 2000
FLASH_ATTENTION_TOKENS, FLASH_ATTENTION_WIDTH = 16384, 2048
"""Of every call in FlashAttention-2's benchmark."""


def table_constants(folder):
    """By preset, the Hardware that the tables alone give. It prints how closely that follows them."""
    facts = json.loads((folder / "hardware.json").read_text())
    published = {ALIASES.get(name, name): gpu for name, gpu in facts["gpus"].items()}
    products, attention = _products(folder), _attention(folder, facts)
    sustained = _training_operators(folder)
    found = {}
    for gpu, samples in products.items():
        copy, sheet = (published[gpu][f"{kind}memory_bandwidth_GBps"] for kind in ("measured_", ""))
        bandwidth = 1e9 * (copy["value"] if copy else STREAM_SHARE * sheet["value"])
        hardware = replace(Hardware.preset(gpu), memory_bandwidth=bandwidth)
        hardware = _fit(f"{gpu} products", hardware, ("flops", "exposed_share", "kernel_latency"), samples)
        if gpu in sustained:
            hardware = _fit(f"{gpu} products in training", hardware, ("flops",), sustained[gpu]["matmul"])
            attention[gpu] = sustained[gpu]["sdp"]
        else:
            hardware = replace(hardware, flops=SUSTAINED_SHARE * hardware.flops)
        if gpu in attention:
            hardware = _fit(f"{gpu} attention", hardware, ("attention_flops", "attention_ramp"), attention[gpu])
        found[gpu] = replace(hardware, memory_bandwidth=KERNEL_SHARE * bandwidth)
    return found


def _fit(title, hardware, fields, samples):
    """A sample is some calls' work, and the seconds that they took together."""
    samples = samples[:: math.ceil(len(samples) / MOST_SAMPLES)]

    def residuals(trial):
        return [math.log(sum(device_seconds(work, trial) for work in calls) / seconds) for calls, seconds in samples]

    hardware = fitted(hardware, fields, residuals)
    figures = ", ".join(f"{field} {getattr(hardware, field):.3g}" for field in fields)
    print(f"{title}: {figures}; {statistics.mean(map(abs, residuals(hardware))):.1%} off on {len(samples)} shapes")
    return hardware


def _product(m, n, k, batch=1, result_bytes=2):
    traffic = batch * (2 * (m + n) * k + result_bytes * m * n)
    return Work(flops=2 * batch * m * n * k, traffic=traffic, launches=1, is_half=True)


def _causal_attention(rows, length, heads, key_heads, features, is_backward=False):
    flops = (5 if is_backward else 2) * rows * heads * length**2 * features
    traffic = (2 if is_backward else 1) * 4 * rows * length * (heads + key_heads) * features
    return Work(flops, traffic, launches=1, is_half=True, attention=AttentionShape(length / 2, features, is_backward))


def _rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def _products(folder):
    samples = defaultdict(list)
    for row in _rows(folder / "matmul_bf16.csv"):
        m, n, k = (int(row[size]) for size in "mnk")
        if m >= LEAST_ROWS:
            samples[ALIASES.get(row["gpu"], row["gpu"])].append(([_product(m, n, k)], float(row["ms"]) / 1e3))
    return samples


def _attention(folder, facts):
    """Only FlashAttention-2's times, since PyTorch does not have vLLM's later kernels."""
    samples = defaultdict(list)
    for row in _rows(folder / "attention_forward_bf16.csv"):
        sizes = [int(row[size]) for size in ("batch", "seq", "heads", "kv_heads", "head_dim")]
        if row["kernel"].endswith("fa2") and sizes[1] >= LEAST_ROWS and sizes[2] >= 16 and sizes[4] <= 128:
            samples[row["gpu"]].append(([_causal_attention(*sizes)], float(row["ms"]) / 1e3))

    both_ways = facts["flash_attention_2_forward_backward"]
    for gpu, column in (("a100", "a100_80gb"), ("h100", "h100_sxm")):
        for features in (64, 128):
            for length, rate in zip(both_ways["lengths"], both_ways[f"{column}_dim{features}"], strict=True):
                heads = FLASH_ATTENTION_WIDTH // features
                sizes = FLASH_ATTENTION_TOKENS // length, length, heads, heads, features
                calls = [_causal_attention(*sizes, is_backward) for is_backward in (False, True)]
                samples[gpu].append((calls, sum(work.flops for work in calls) / rate / 1e12))
    return samples


def _training_operators(folder):
    """Products in all three layouts, and attention both ways, as they ran under load."""
    samples = defaultdict(list)
    for row in _rows(folder / "b200_training_ops.csv"):
        size = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", row["shape"])}
        rate = float(row["fraction_of_2250_tflops"]) * 2250e12
        if row["op"] == "matmul":
            result_bytes = (4 if "fp32" in row["shape"] else 2) * (2 if "accumulate=True" in row["shape"] else 1)
            work = _product(size["m"], size["n"], size["k"], size["b"], result_bytes)
            samples["matmul"].append(([work], work.flops / rate))
        elif row["op"].startswith("sdp") and size["qk_head_dim"] == size["v_head_dim"] and size["head_num"] >= 16:
            sizes = (size[name] for name in ("batch", "seq_len", "head_num", "kv_head_num", "qk_head_dim"))
            work = _causal_attention(*sizes, is_backward=row["op"] == "sdp_bwd")
            samples["sdp"].append(([work], 2 * work.flops / rate))  # its rates also count the masked scores
    return {"b200": samples}
