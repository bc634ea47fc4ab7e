"""The Transformer of the GPipe and PipeOffload papers, in plain PyTorch."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


class Block(nn.Module):
    """Without `fused`, attention keeps its probabilities for the backward pass, as it did when GPipe was measured."""

    def __init__(self, width, heads, dropout=0.0, fused=True):
        super().__init__()
        self.heads, self.fused = heads, fused
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            with sdpa_kernel(SDPBackend.MATH):  # or the compiler would fuse it
                mixed = torch.softmax(q * q.shape[-1] ** -0.5 @ k.mT, -1) @ v
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.second_norm(x)))))


class Transformer(nn.Module):
    def __init__(self, blocks, width, heads, vocabulary, **options):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(width, heads, **options) for _ in range(blocks)))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens, labels):
        return F.cross_entropy(self.head(self.blocks(self.embed(tokens))).flatten(0, 1), labels.flatten())
