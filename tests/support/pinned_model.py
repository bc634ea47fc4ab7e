"""The model whose generated code is in fixtures/generated_code. That code cites these lines by number."""

from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 16, bias=False), nn.Linear(16, 4, bias=False)

    def forward(self, x):
        hidden = self.up(x).relu()
        return x + self.down(hidden)


class Pinned(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.mean()
