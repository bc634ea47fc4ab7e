"""Small language models, each of which keeps or breaks one assumption about its positions."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.token_batches import IGNORED, VOCAB

WIDTH = 16
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def stock(name="llama", auto=transformers.AutoModelForCausalLM, **changes):
    grouped = {} if name in ("bert", "gpt2", "mamba", "modernbert") else {"num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(name, **{**SIZES, **grouped, "use_cache": False, **changes})
    for field, value in config.to_dict().items():
        if "drop" in field and isinstance(value, float) and field not in changes:
            setattr(config, field, 0.0)
    return auto.from_config(config).train()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, mask):
        query, key, value = self.qkv(self.norm(hidden)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, mask)
        return hidden + self.out(attended.transpose(1, 2).flatten(2)).tanh()


def causal(shown):
    length = shown.shape[1]
    return torch.ones(length, length, dtype=torch.bool, device=shown.device).tril() & shown[:, None, None]


def shifted_loss(model, hidden, labels, shown):
    return F.cross_entropy(model.head(hidden)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Decoder(nn.Module):
    """`between` runs between its two layers."""

    def __init__(self, between=None, loss=shifted_loss, mask=causal, checkpoints=False, positions=torch.positive):
        super().__init__()
        self.embed, self.table = nn.Embedding(VOCAB, WIDTH), nn.Parameter(torch.randn(64, WIDTH))
        self.first, self.second, self.head = Layer(), Layer(), nn.Linear(WIDTH, VOCAB)
        self.positions = positions
        self.between, self.loss, self.mask, self.checkpoints = between, loss, mask, checkpoints

    def forward(self, input_ids, attention_mask, labels):
        shown = attention_mask.bool()
        hidden, mask = self.embed(input_ids) + self.positions(self.table[: input_ids.shape[1]]), self.mask(shown)
        for layer in (self.first, self.second):
            hidden = checkpoint(layer, hidden, mask, use_reentrant=False) if self.checkpoints else layer(hidden, mask)
            if layer is self.first and self.between is not None:
                hidden = self.between(hidden)
        return self.loss(self, hidden, labels, shown)


class Convolved(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=1)

    def forward(self, hidden):
        return super().forward(hidden.mT).mT


class NoisyGradient(torch.autograd.Function):
    """It gives every position a gradient."""

    @staticmethod
    def forward(ctx, hidden):
        ctx.save_for_backward(hidden)
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0.01 * ctx.saved_tensors[0]


class MaskedInForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, errors, mask):
        return errors * mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def with_hook(hook):
    def between(hidden):
        hidden = hidden * 1
        hidden.register_hook(hook)
        return hidden

    return between


def per_token(model, hidden, labels):
    return F.cross_entropy(model.head(hidden).mT, labels, reduction="none")


def gathered_loss(model, hidden, labels, shown):
    picked = model.head(hidden).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return -(picked * (labels != IGNORED)).sum() / (hidden.shape[0] * hidden.shape[1])


def last_token_loss(model, hidden, labels, shown):
    positions = torch.arange(shown.shape[1], device=shown.device)
    rows = torch.arange(shown.shape[0], device=shown.device)
    return model.head(hidden)[rows, (positions * shown).argmax(1)].square().mean()


def two_shifts(model, hidden, labels, shown):
    further = F.cross_entropy(model.head(hidden[:, :-2]).flatten(0, 1), labels[:, 2:].flatten(), reduction="sum")
    return shifted_loss(model, hidden, labels, shown) + 0.1 * further


def windowed(shown):
    return causal(shown).triu(-2)


def in_two_documents(shown):
    is_first = torch.arange(shown.shape[1], device=shown.device) < 4
    return causal(shown) & (is_first == is_first[:, None])


def added(shown):
    """A query that sees nothing then attends to everything."""
    return torch.where(causal(shown), 0.0, torch.finfo(torch.float32).min)


def with_distances(shown):
    positions = torch.arange(shown.shape[1], device=shown.device)
    return added(shown) + 0.1 * (positions - positions[:, None])


SAVING = {
    "plain": {},
    "window": {"mask": windowed},
    "bidirectional": {"mask": lambda shown: shown[:, None, None]},
    "added mask": {"mask": added},
    "checkpoints": {"checkpoints": True},
    "scaled by the length": {"between": lambda hidden: hidden * hidden.shape[1] / hidden.shape[0]},
    "a layer on the table": {"positions": lambda table: F.layer_norm(table, [WIDTH]).tanh()},
    "linear hook": {"between": with_hook(lambda gradient: 2 * gradient)},
    "classes on the second axis": {"loss": lambda m, h, labels, shown: F.cross_entropy(m.head(h).mT, labels)},
    "gather and mask": {"loss": gathered_loss},
    "smoothed": {
        "loss": lambda m, h, y, shown: F.cross_entropy(m.head(h).flatten(0, 1), y.flatten(), label_smoothing=0.1)
    },
    "where": {"loss": lambda m, h, labels, shown: torch.where(shown, m.head(h).logsumexp(-1), 0).sum()},
    "mean of the masked": {"loss": lambda m, h, labels, shown: per_token(m, h, labels).mean()},
    "by row": {"loss": lambda m, h, labels, shown: F.softplus(per_token(m, h, labels).sum(1) - 9).mean()},
    "pooled": {"loss": lambda m, h, y, shown: m.head((h * shown[..., None]).sum(1) / shown.sum(1)[:, None]).std()},
    "last token": {"loss": last_token_loss},
    "from the second": {"loss": lambda m, h, y, shown: F.cross_entropy(m.head(h[:, 1:]).mT, y[:, 1:])},
}
"""Arguments of a Decoder in which padding on the right is dead."""

BREAKING = {
    "mean over all positions": {"loss": lambda m, h, labels, shown: m.head(h).square().mean()},
    "penalty on all": {"loss": lambda m, h, y, shown: shifted_loss(m, h, y, shown) + 0.1 * h.square().sum()},
    "square of the positions' mean": {"loss": lambda m, h, labels, shown: m.head(h.mean(1)).square().sum()},
    "mask in forward only": {
        "loss": lambda m, h, labels, shown: MaskedInForwardOnly.apply(m.head(h).logsumexp(-1), shown).sum()
    },
    "penalty on the table": {
        "loss": lambda m, h, y, shown: shifted_loss(m, h, y, shown) + m.table[: h.shape[1]].square().sum()
    },
    "mean over the rows": {"loss": lambda m, h, labels, shown: per_token(m, h, labels).mean(0).sum()},
    "square of the rows' mean": {"loss": lambda m, h, labels, shown: per_token(m, h, labels).mean(0).square().sum()},
    "added to the rows' sum": {"loss": lambda m, h, labels, shown: (per_token(m, h, labels).sum(0) + 1).sum()},
    "table added to the rows' sum": {"loss": lambda m, h, y, shown: (h.sum(0) + m.table[: h.shape[1]]).sum()},
    "hook on the table": {"positions": with_hook(lambda gradient: gradient + 0.01)},
    "hook on a scaled table": {"positions": lambda table: with_hook(lambda gradient: gradient + 0.01)(table.tanh())},
    "features taken for positions": {
        "loss": lambda m, h, y, shown: (h[..., :2].flatten(1)[:, : h.shape[1]] * shown).sum()
    },
    "neighbours": {"loss": lambda m, h, y, shown: (m.head(h[:, 1:] * h[:, :-1]).sum(-1) * shown[:, 1:]).sum()},
    "two shifts": {"loss": two_shifts},
    "convolution": {"between": Convolved},
    "running sum": {"between": lambda hidden: hidden.cumsum(1) / 4},
    "reversed": {"between": lambda hidden: hidden.flip(1)},
    "rolled": {"between": lambda hidden: hidden + hidden.roll(-1, 1)},
    "centered in the row": {"between": lambda hidden: hidden - hidden.mean(1, keepdim=True)},
    "centered in the batch": {"between": lambda hidden: hidden - hidden.mean(0)},
    "scaled by all": {"between": lambda hidden: hidden / hidden.square().sum().sqrt()},
    "rows and positions swapped": {"between": lambda hidden: hidden.transpose(0, 1).reshape(hidden.shape)},
    "noisy gradient": {"between": NoisyGradient.apply},
    "hook that adds": {"between": with_hook(lambda gradient: gradient + 0.01)},
    "hook that centers": {"between": with_hook(lambda gradient: gradient - gradient.mean(1, keepdim=True))},
    "hook that normalizes": {"between": with_hook(lambda gradient: gradient / gradient.norm())},
    "distances in the mask": {"mask": with_distances},
    "mask without padding": {"mask": lambda shown: None},
    "future only": {"mask": lambda shown: causal(torch.ones_like(shown)).mT},
}
"""Those in which it may not be, or in which positions read each other outside attention."""


def decoder(name):
    arguments = dict((SAVING | BREAKING)[name])
    if arguments.get("between") is Convolved:
        arguments["between"] = Convolved()
    return Decoder(**arguments)
