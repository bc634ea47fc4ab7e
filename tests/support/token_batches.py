"""Seeded batches as collators make them: padded on either side, packed, or one long row."""

import torch
from torch.nn.utils.rnn import pad_sequence

VOCAB, IGNORED = 48, -100


def documents(lengths, seed=0, prompts=True):
    """Tokens and labels. With `prompts`, a random first part of each does not count."""
    generator, made = torch.Generator().manual_seed(seed), []
    for length in lengths:
        tokens = torch.randint(1, VOCAB, (length,), generator=generator)
        prompt = int(torch.randint(1, max(length, 2), (), generator=generator)) if prompts else 0
        made.append((tokens, tokens.masked_fill(torch.arange(length) < prompt, IGNORED)))
    return made


def padded(lengths, side="right", **options):
    tokens, labels = zip(*documents(lengths, **options), strict=True)
    ids = pad_sequence(tokens, batch_first=True, padding_side=side)
    labels = pad_sequence(labels, batch_first=True, padding_value=IGNORED, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def packed(lengths, rows=1, **options):
    tokens, labels = zip(*documents(lengths, **options), strict=True)
    positions = torch.cat([torch.arange(length) for length in lengths])
    columns = {"input_ids": torch.cat(tokens), "position_ids": positions, "labels": torch.cat(labels)}
    return {name: column.view(rows, -1) for name, column in columns.items()}


def long_rows(length, rows=1, seed=0):
    tokens = torch.randint(1, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens, "labels": tokens.clone()}


def random_padded(random, rows=5):
    """Any lengths and side; perhaps with holes in the mask, labels on padding, or a row without labels."""
    lengths = [12, *(random.randint(1, 12) for _ in range(rows - 1))]
    random.shuffle(lengths)
    batch = padded(lengths, random.choice(["right", "left"]), seed=random.randrange(99), prompts=random.random() < 0.7)
    row, position = random.randrange(rows), random.randrange(1, 11)
    match random.choice(["plain", "plain", "hole", "counted hole", "labels on padding", "no labels", "few labels"]):
        case "hole":
            batch["attention_mask"][row, position], batch["labels"][row, position + 1] = 0, IGNORED
        case "counted hole":
            batch["attention_mask"][row, position] = 0
        case "labels on padding":
            batch["labels"][row] = batch["input_ids"][row]
        case "no labels":
            batch["labels"][lengths.index(12) - 1] = IGNORED
        case "few labels":
            batch["labels"][:, 1:-1:2] = IGNORED
    return batch
