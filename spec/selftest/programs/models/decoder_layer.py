"""One pre-norm decoder layer that builds its own causal mask."""

from torch import nn


class DecoderBlock(nn.Module):
    def __init__(self, dim, heads, mlp_ratio=4, drop=0.1):
        super().__init__()
        self.masked = nn.MultiheadAttention(dim, heads, batch_first=True)
        self.cross = nn.MultiheadAttention(dim, heads, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(dim, dim * mlp_ratio), nn.ReLU(), nn.Linear(dim * mlp_ratio, dim))
        self.n1, self.n2, self.n3 = (nn.LayerNorm(dim) for _ in range(3))
        self.drop = nn.Dropout(drop)

    def forward(self, x, encoded):
        future = x.new_ones(x.size(1), x.size(1)).triu(1).bool()
        y = self.n1(x)
        x = x + self.drop(self.masked(y, y, y, attn_mask=future)[0])
        x = x + self.drop(self.cross(self.n2(x), encoded, encoded)[0])
        return x + self.drop(self.mlp(self.n3(x)))
