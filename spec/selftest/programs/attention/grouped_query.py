"""Several query heads share each head of keys and values."""

from torch import nn


class GroupedQueryAttention(nn.Module):
    def __init__(self, d_model, num_heads=8, num_kv_heads=2):
        super().__init__()
        self.head_dim, self.repeats = d_model // num_heads, num_heads // num_kv_heads
        self.q_proj = nn.Linear(d_model, d_model)
        self.k_proj = nn.Linear(d_model, num_kv_heads * self.head_dim)
        self.v_proj = nn.Linear(d_model, num_kv_heads * self.head_dim)
        self.o_proj = nn.Linear(d_model, d_model)

    def forward(self, x, mask=None):
        q, k, v = (f(x).unflatten(2, (-1, self.head_dim)) for f in (self.q_proj, self.k_proj, self.v_proj))
        k, v = k.repeat_interleave(self.repeats, dim=2), v.repeat_interleave(self.repeats, dim=2)
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * self.head_dim**-0.5
        if mask is not None:
            scores = scores.masked_fill(mask == 0, float("-inf"))
        out = scores.softmax(dim=-1) @ v.transpose(1, 2)
        return self.o_proj(out.transpose(1, 2).reshape(x.shape))
