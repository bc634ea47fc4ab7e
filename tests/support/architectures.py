"""Small versions of well-known models in plain PyTorch. Each builder returns the model and a maker of batches."""

import torch
import torch.nn.functional as F
from torch import nn


def convolution(inputs, outputs, norm=nn.BatchNorm2d):
    return nn.Sequential(norm(inputs), nn.ReLU(inplace=True), nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))


class DenseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 4, 3), nn.Linear(16, 5)
        self.layers = nn.ModuleList(convolution(4 * index, 4) for index in (1, 2, 3))

    def forward(self, images, labels):
        features = [self.stem(images)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return F.cross_entropy(self.head(F.adaptive_avg_pool2d(torch.cat(features, 1), 1).flatten(1)), labels)

    @staticmethod
    def batch(count, length):
        return torch.randn(count, 3, length, length), torch.randint(5, (count,))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 5, 1)
        self.down = nn.ModuleList(convolution(4, 4, lambda size: nn.GroupNorm(2, size)) for _ in range(2))
        self.up = nn.ModuleList(nn.ConvTranspose2d(4, 4, 2, 2) for _ in range(2))
        self.merge = nn.ModuleList(nn.Conv2d(8, 4, 1) for _ in range(2))

    def forward(self, images, labels):
        h, skips = self.stem(images.contiguous(memory_format=torch.channels_last)), []
        for down in self.down:
            skips.append(h)
            h = F.max_pool2d(down(h), 2)
        for up, merge in zip(self.up, self.merge, strict=True):
            h = merge(torch.cat([up(h), skips.pop()], 1))
        return F.cross_entropy(self.head(h), labels, ignore_index=0)

    @staticmethod
    def batch(count, length):
        return torch.randn(count, 3, length, length), torch.randint(5, (count, length, length))


class Translator(nn.Module):
    """As nn.Transformer has it by default, lengths come first."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.core = nn.Transformer(8, 2, 1, 2, 16, dropout=0.0)

    def forward(self, source, target, padding, mask):
        masks = {"tgt_mask": mask, "src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        logits = self.head(self.core(self.embed(source), self.embed(target), **masks))
        return F.cross_entropy(logits.flatten(0, 1), target.flatten(), ignore_index=0)

    @staticmethod
    def batch(count, length):
        source, target = torch.randint(11, (length, count)), torch.randint(11, (length - 1, count))
        padding = torch.arange(length) > torch.arange(count)[:, None]
        return source, target, padding, nn.Transformer.generate_square_subsequent_mask(length - 1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(11, 8), nn.LSTM(8, 8, 2, batch_first=True), nn.Linear(8, 11)

    def forward(self, tokens):
        logits = self.head(self.lstm(self.embed(tokens[:, :-1]))[0])
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)

    @staticmethod
    def batch(count, length):
        return (torch.randint(11, (count, length)),)
