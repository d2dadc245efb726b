"""One encoder layer, with its feed-forward written inline."""

from torch import nn


class EncoderLayer(nn.Module):
    def __init__(self, embed_dim, num_heads, ff_dim, rate=0.1):
        super().__init__()
        self.att = nn.MultiheadAttention(embed_dim, num_heads, batch_first=True)
        self.dense1, self.dense2 = nn.Linear(embed_dim, ff_dim), nn.Linear(ff_dim, embed_dim)
        self.layernorm1, self.layernorm2 = nn.LayerNorm(embed_dim), nn.LayerNorm(embed_dim)
        self.dropout1, self.dropout2 = nn.Dropout(rate), nn.Dropout(rate)

    def forward(self, inputs, padding=None):
        attn_output = self.att(inputs, inputs, inputs, key_padding_mask=padding)[0]
        out1 = self.layernorm1(inputs + self.dropout1(attn_output))
        ffn_output = self.dense2(self.dense1(out1).relu())
        return self.layernorm2(out1 + self.dropout2(ffn_output))
