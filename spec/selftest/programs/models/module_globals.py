"""Sizes are globals, each sub-layer holds its residual and norm, and the logits are flattened."""

import numpy as np
import torch
from torch import nn

VOCAB_SRC, VOCAB_TGT, MAX_LEN = 30, 40, 32
D_MODEL, D_FF, D_K, D_V = 64, 128, 16, 16
N_LAYERS, N_HEADS = 2, 4
PAD = 0


def sinusoid_table(n_position, width):
    table = np.array([[pos / np.power(10000, 2 * (j // 2) / width) for j in range(width)] for pos in range(n_position)])
    table[:, 0::2] = np.sin(table[:, 0::2])
    table[:, 1::2] = np.cos(table[:, 1::2])
    return torch.FloatTensor(table)


def pad_mask(seq_q, seq_k):
    return seq_k.eq(PAD).unsqueeze(1).expand(-1, seq_q.size(1), -1)


def future_mask(seq):
    shape = (seq.size(0), seq.size(1), seq.size(1))
    return torch.from_numpy(np.triu(np.ones(shape), k=1)).bool().to(seq.device)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.W_Q = nn.Linear(D_MODEL, N_HEADS * D_K)
        self.W_K = nn.Linear(D_MODEL, N_HEADS * D_K)
        self.W_V = nn.Linear(D_MODEL, N_HEADS * D_V)
        self.W_O = nn.Linear(N_HEADS * D_V, D_MODEL)
        self.norm = nn.LayerNorm(D_MODEL)

    def forward(self, Q, K, V, hidden):
        n = Q.size(0)
        q = self.W_Q(Q).view(n, -1, N_HEADS, D_K).transpose(1, 2)
        k = self.W_K(K).view(n, -1, N_HEADS, D_K).transpose(1, 2)
        v = self.W_V(V).view(n, -1, N_HEADS, D_V).transpose(1, 2)
        scores = (q @ k.transpose(-1, -2) / np.sqrt(D_K)).masked_fill(hidden.unsqueeze(1), -1e9)
        attn = scores.softmax(dim=-1)
        out = self.W_O((attn @ v).transpose(1, 2).reshape(n, -1, N_HEADS * D_V))
        return self.norm(out + Q), attn


class PoswiseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv1d(D_MODEL, D_FF, kernel_size=1)
        self.conv2 = nn.Conv1d(D_FF, D_MODEL, kernel_size=1)
        self.layer_norm = nn.LayerNorm(D_MODEL)

    def forward(self, inputs):
        output = self.conv2(self.conv1(inputs.transpose(1, 2)).relu()).transpose(1, 2)
        return self.layer_norm(output + inputs)


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.ffn = Attention(), PoswiseNet()

    def forward(self, x, mask):
        x, weights = self.attn(x, x, x, mask)
        return self.ffn(x), weights


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.dec_attn = Attention()
        self.enc_attn = Attention()
        self.ffn = PoswiseNet()

    def forward(self, y, enc, self_mask, enc_mask):
        y, _ = self.dec_attn(y, y, y, self_mask)
        y, weights = self.enc_attn(y, enc, enc, enc_mask)
        return self.ffn(y), weights


class Embed(nn.Module):
    def __init__(self, vocab):
        super().__init__()
        self.word = nn.Embedding(vocab, D_MODEL)
        self.place = nn.Embedding.from_pretrained(sinusoid_table(MAX_LEN, D_MODEL), freeze=True)

    def forward(self, ids):
        return self.word(ids) + self.place(torch.arange(ids.size(1), device=ids.device))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = Embed(VOCAB_SRC)
        self.layers = nn.ModuleList([EncoderLayer() for _ in range(N_LAYERS)])

    def forward(self, enc_inputs):
        x, mask = self.embed(enc_inputs), pad_mask(enc_inputs, enc_inputs)
        for layer in self.layers:
            x, _ = layer(x, mask)
        return x


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = Embed(VOCAB_TGT)
        self.layers = nn.ModuleList([DecoderLayer() for _ in range(N_LAYERS)])

    def forward(self, dec_inputs, enc_inputs, enc_outputs):
        self_mask = pad_mask(dec_inputs, dec_inputs) | future_mask(dec_inputs)
        enc_mask = pad_mask(dec_inputs, enc_inputs)
        y, maps = self.embed(dec_inputs), []
        for layer in self.layers:
            y, weights = layer(y, enc_outputs, self_mask, enc_mask)
            maps.append(weights)
        return y, maps


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Encoder(), Decoder()
        self.projection = nn.Linear(D_MODEL, VOCAB_TGT, bias=False)

    def forward(self, enc_inputs, dec_inputs):
        y, maps = self.decoder(dec_inputs, enc_inputs, self.encoder(enc_inputs))
        logits = self.projection(y)
        return logits.view(-1, logits.size(-1)), maps
