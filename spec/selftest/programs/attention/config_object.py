"""Reads a config whose class is defined elsewhere; an additive mask; a tuple result."""

import math

import torch
from torch import nn


class EncoderSelfAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        if config.hidden_size % config.num_attention_heads:
            raise ValueError("the heads must divide the hidden size")
        self.head_size = config.hidden_size // config.num_attention_heads
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    def heads(self, layer, x):
        return layer(x).view(*x.shape[:-1], -1, self.head_size).permute(0, 2, 1, 3)

    def forward(self, hidden_states, attention_mask=None, output_attentions=False):
        q, k, v = (self.heads(layer, hidden_states) for layer in (self.query, self.key, self.value))
        scores = torch.matmul(q, k.transpose(-1, -2))
        scores = scores / math.sqrt(self.head_size)
        if attention_mask is not None:
            scores = scores + attention_mask
        probs = self.dropout(scores.float().softmax(dim=-1).type_as(scores))
        context = torch.matmul(probs, v).permute(0, 2, 1, 3).contiguous()
        output = self.dense(context.view(hidden_states.shape))
        return (output, probs) if output_attentions else (output,)
