"""A model of halves that its caller builds. Only the encoder has a default padding id."""

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self, vocab_size, d_model, n_heads, max_len, pad_id=1):
        super().__init__()
        self.pad_id, self.embedding = pad_id, nn.Embedding(vocab_size, d_model, pad_id)
        self.positions = nn.Parameter(torch.randn(max_len, d_model))
        self.layer = nn.TransformerEncoderLayer(d_model, n_heads, 4 * d_model, batch_first=True)

    def forward(self, src):
        x = self.embedding(src) + self.positions[: src.size(1)]
        return self.layer(x, src_key_padding_mask=src == self.pad_id)


class Decoder(nn.Module):
    def __init__(self, vocab_size, d_model, n_heads, max_len, pad_id):
        super().__init__()
        self.pad_id, self.embedding = pad_id, nn.Embedding(vocab_size, d_model, pad_id)
        self.positions = nn.Parameter(torch.randn(max_len, d_model))
        self.layer = nn.TransformerDecoderLayer(d_model, n_heads, 4 * d_model, batch_first=True)
        self.head = nn.Linear(d_model, vocab_size)

    def forward(self, tgt, memory, src):
        y = self.embedding(tgt) + self.positions[: tgt.size(1)]
        future = torch.ones(tgt.size(1), tgt.size(1), dtype=torch.bool, device=tgt.device).triu(1)
        return self.head(self.layer(y, memory, future, memory_key_padding_mask=src == self.pad_id))


class Seq2Seq(nn.Module):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder

    def forward(self, src, tgt):
        return self.decoder(tgt, self.encoder(src), src)
