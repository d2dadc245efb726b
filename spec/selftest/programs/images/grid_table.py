import torch


def position_table(height, width, d_model):
    rates = 10000 ** -torch.linspace(0, 1, d_model // 4)
    y, x = (
        axis.flatten()[:, None] * rates
        for axis in torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    )
    return torch.stack([y.sin(), y.cos(), x.sin(), x.cos()], dim=-1).flatten(1)
