"""Time greedy decoding on two CPU ranks against one eager process with one thread.

    python -m benchmarks.generation [--rows 8] [--tokens 24] [--rounds 3] [--in-place]

SmolLM2-135M-Instruct continues left-padded prompts in float32. The two take turns, and the figures are medians.
Decoding is timed from the first new token to the last; the whole call includes the prompt. The tokens must be equal.
"""

import argparse
import copy
import statistics
import time

import torch
import transformers

import pipecompile
from benchmarks.contenders import positive

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 0.7
TOPICS = ["gravity", "the French Revolution", "how a compiler works", "tides", "why the sky is blue", "chess openings"]


class Clock(transformers.generation.BaseStreamer):
    """It is given the prompt, and then each new token."""

    def __init__(self):
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def timed(generator, prompts, tokens):
    """The result, and the seconds for each decoded token and for the whole call."""
    clock, start = Clock(), time.perf_counter()
    result = generator.generate(
        **prompts, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, streamer=clock
    )
    return result, (clock.times[-1] - clock.times[1]) / (tokens - 1), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=positive, default=8)
    parser.add_argument("--tokens", type=positive, default=24, help="to decode after the first")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--in-place", action="store_true", help="call model.generate, not pipe.generate")
    options = parser.parse_args()

    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    texts = [f"Here is a short explanation of {TOPICS[row % len(TOPICS)]}:" for row in range(options.rows)]
    prompts = tokenizer(texts, padding=True, return_tensors="pt")
    eager = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = copy.deepcopy(eager)

    with pipecompile.compile(model, gpus=2, device="cpu", inplace=options.in_place) as pipe:
        generator = model if options.in_place else pipe
        print(f"the first call, which compiles, takes {timed(generator, prompts, 3)[2]:.0f} s")
        timed(eager, prompts, 3)
        rounds = []
        for _ in range(options.rounds):
            (expected, *theirs), (tokens, *ours) = (
                timed(each, prompts, options.tokens + 1) for each in (eager, generator)
            )
            assert torch.equal(tokens, expected), "the tokens differ from eager's"
            rounds.append((theirs, ours))
    for index, what in enumerate(("a decoded token", "the whole call")):
        theirs, ours = (statistics.median(each[side][index] for each in rounds) for side in (0, 1))
        ratio = statistics.median(each[0][index] / each[1][index] for each in rounds)
        print(f"{what}: eager {1000 * theirs:.0f} ms, two ranks {1000 * ours:.0f} ms, {ratio:.2f} of eager's speed")
    print(f"the target for decoding is {TARGET}")


if __name__ == "__main__":
    main()
