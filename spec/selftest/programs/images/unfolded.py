from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Config:
    image_size: int = 28
    patch_size: int = 7
    n_channels: int = 1
    d_model: int = 64
    n_heads: int = 4
    n_layers: int = 4
    n_classes: int = 10


def waves(index, width):
    angles = index[:, None] / 10000 ** (torch.arange(0, width, 2) / width)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class Classifier(nn.Module):
    def __init__(self, config: Config):
        super().__init__()
        self.p, side, d = config.patch_size, config.image_size // config.patch_size, config.d_model
        self.embed = nn.Linear(config.n_channels * self.p**2, d)
        cells = torch.arange(side * side)
        self.register_buffer("table", torch.cat([waves(cells // side, d // 2), waves(cells % side, d // 2)], dim=1))
        layer = nn.TransformerEncoderLayer(d, config.n_heads, 2 * d, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, config.n_layers, enable_nested_tensor=False)
        self.head = nn.Linear(d, config.n_classes)

    def forward(self, pictures):
        tiles = pictures.unfold(2, self.p, self.p).unfold(3, self.p, self.p)
        tiles = tiles.permute(0, 2, 3, 1, 4, 5)
        x = self.embed(tiles.reshape(len(pictures), -1, self.embed.in_features))
        x = self.encoder(x + self.table)
        return self.head(x.mean(dim=1))
