"""A head and its cross-entropy, plain and in chunks, on one CPU thread: python -m benchmarks.chunked_head"""

from __future__ import annotations

import time

import torch
from torch.nn import functional as F

from pipecompile.ops.head import HEAD_LOSS, HEAD_LOSS_BACKWARD
from pipecompile.utils.heap import heap_for_step

aten = torch.ops.aten
WIDTH, ROUNDS = 256, 3
SIZES = ((8192, 200), (8192, 800), (128_256, 800))
"""Classes and tokens."""


def seconds(classes: int, tokens: int) -> dict[str, float]:
    """The least processor time that each form takes, forward and backward. The forms take turns."""
    hidden, weight, labels = (
        torch.randn(tokens, WIDTH),
        torch.randn(classes, WIDTH) / 50,
        torch.randint(classes, [tokens]),
    )
    total, seed, operands = torch.zeros_like(weight), torch.tensor(1.0), (hidden, weight, None, labels, -100, "", False)

    def plain() -> None:
        normalized = F.linear(hidden, weight).log_softmax(1)
        F.nll_loss(normalized, labels, reduction="none")
        gradient = aten.nll_loss_backward(seed, normalized, labels, None, 2, -100, seed)
        gradient = aten._log_softmax_backward_data(gradient, normalized, 1, torch.float32)
        gradient.mm(weight)
        total.addmm_(gradient.t(), hidden)

    def once() -> None:
        HEAD_LOSS_BACKWARD(total, seed, [True, False], *operands)

    def twice() -> None:
        HEAD_LOSS(*operands)
        once()

    least = dict.fromkeys((plain, once, twice), torch.inf)
    for form in list(least) * ROUNDS:
        start = time.process_time()
        form()
        least[form] = min(least[form], time.process_time() - start)
    return {form.__name__: value for form, value in least.items()}


def main() -> None:
    torch.set_num_threads(1)
    for classes, tokens in SIZES:
        with heap_for_step(is_frugal=False):
            times = ", ".join(f"{name} {value * 1e3:.0f} ms" for name, value in seconds(classes, tokens).items())
        print(f"{classes} classes, {tokens} tokens: {times}")


if __name__ == "__main__":
    main()
