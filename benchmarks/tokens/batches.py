"""Batches as fine-tuning makes them, with the lengths of public instruction data, and a stock model for them."""

import json
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

VOCAB, IGNORED = 8192, -100
DATA_SETS = ["gsm8k", "self_instruct"]
LENGTHS = json.loads((Path(__file__).parent / "lengths.json").read_text())


def stock_model(args):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        args.config,
        vocab_size=VOCAB,
        hidden_size=args.width,
        intermediate_size=3 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=args.width // 4,
        pad_token_id=0,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def documents(data_set, step, args):
    """The tokens and labels of one step's examples. Only the answers count."""
    generator, lengths, made = torch.Generator().manual_seed(step), LENGTHS[data_set], []
    for index in range(step * args.rows, (step + 1) * args.rows):
        prompt, answer = (max(1, round(length * args.stretch)) for length in lengths[index % len(lengths)])
        tokens = torch.randint(1, VOCAB, (min(prompt + answer, args.longest),), generator=generator)
        made.append((tokens, tokens.masked_fill(torch.arange(len(tokens)) < prompt, IGNORED)))
    return made


def long_document(step, length):
    tokens = torch.randint(1, VOCAB, (length,), generator=torch.Generator().manual_seed(step))
    return tokens, tokens


def padded(examples, side="right"):
    """What most collators give: every row as long as the longest."""
    tokens, labels = zip(*examples, strict=True)
    ids = pad_sequence(tokens, batch_first=True, padding_side=side)
    labels = pad_sequence(labels, batch_first=True, padding_value=IGNORED, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def packed(examples):
    """What padding-free collators give: one row, whose positions start again with each example."""
    tokens, labels = zip(*examples, strict=True)
    positions = torch.cat([torch.arange(len(row)) for row in tokens])
    return {"input_ids": torch.cat(tokens)[None], "position_ids": positions[None], "labels": torch.cat(labels)[None]}


def alone(example):
    tokens, labels = example
    return {"input_ids": tokens[None], "labels": labels[None]}


def label_count(batch):
    return int((batch["labels"][:, 1:] != IGNORED).sum())


def check_losses(who, losses, expected):
    for step, (loss, eager) in enumerate(zip(losses, expected, strict=True)):
        if not abs(loss - eager) <= 1e-5 * abs(eager):
            raise SystemExit(f"{who}: the loss of step {step} is {loss:.6f}, and eager's is {eager:.6f}")
