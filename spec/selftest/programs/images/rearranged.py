import torch
from einops import rearrange
from torch import nn


class Encoder(nn.Module):
    def __init__(self, image_size, patch_size, dim, heads, channels=3):
        super().__init__()
        self.patch_size, side = patch_size, image_size // patch_size
        self.to_tokens = nn.Linear(channels * patch_size**2, dim)
        self.rows = nn.Parameter(torch.randn(side, 1, dim))
        self.columns = nn.Parameter(torch.randn(1, side, dim))
        self.layer = nn.TransformerEncoderLayer(dim, heads, 4 * dim, dropout=0.0)

    def forward(self, img):
        x = rearrange(img, "b c (h p) (w q) -> b h w (p q c)", p=self.patch_size, q=self.patch_size)
        positions = self.rows + self.columns
        x = self.to_tokens(x) + positions
        return self.layer(rearrange(x, "b h w d -> (h w) b d"))
