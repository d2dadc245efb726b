import torch
from torch import nn


class Recogniser(nn.Module):
    def __init__(self, vocab_size, d_model, n_heads, n_mels=40, max_len=500):
        super().__init__()
        self.subsample = nn.Sequential(nn.Conv2d(1, 8, 3, stride=2), nn.ReLU(), nn.Conv2d(8, 8, 3, stride=2), nn.ReLU())
        self.project = nn.Linear(8 * (((n_mels - 1) // 2 - 1) // 2), d_model)
        self.embed, self.places = nn.Embedding(vocab_size, d_model), nn.Embedding(max_len, d_model)
        self.encoder = nn.TransformerEncoderLayer(d_model, n_heads, 32, dropout=0.0, batch_first=True)
        self.decoder = nn.TransformerDecoderLayer(d_model, n_heads, 32, dropout=0.0, batch_first=True)
        self.head = nn.Linear(d_model, vocab_size)

    def forward(self, mels, mel_lengths, text):
        x = self.subsample(mels.unsqueeze(1))
        b, c, t, f = x.shape
        x = self.project(x.transpose(1, 2).reshape(b, t, c * f)) + self.places.weight[:t]
        lengths = ((mel_lengths - 1) // 2 - 1) // 2
        padding = torch.arange(t) >= lengths[:, None]
        memory = self.encoder(x, src_key_padding_mask=padding)
        future = torch.ones(text.size(1), text.size(1), dtype=torch.bool).triu(1)
        y = self.embed(text) + self.places.weight[: text.size(1)]
        return self.head(self.decoder(y, memory, tgt_mask=future, memory_key_padding_mask=padding))
