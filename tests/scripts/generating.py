"""What tests/generation/test_generate.py runs under torchrun."""

import os

import torch

from tests.support.generation import assert_generates_as, compiled, prompts, tiny

torch.manual_seed(0)
reference, pipe = compiled(model := tiny(), inplace=True)
with pipe:
    ours, theirs = assert_generates_as(reference, model, do_sample=True)
    if os.environ["RANK"] == "0":  # one process reads the other's part of the cache, and holds it for longer
        keys = ours.past_key_values.layers[1].keys
        torch.testing.assert_close(keys, theirs.past_key_values.layers[1].keys, rtol=1e-3, atol=1e-4)
    del ours
    assert_generates_as(reference, model, num_beams=2)

    tokens = prompts(4, padded=False)["input_ids"]
    for each in (model, reference):
        each(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert_generates_as(reference, pipe)
print("done\n", end="")
