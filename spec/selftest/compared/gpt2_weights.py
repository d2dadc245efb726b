"""Load the weights of Hugging Face's GPT-2 into a short one."""

import torch


def port_of(original, cls):
    """With a copy of the weights of a `GPT2LMHeadModel`, which keeps its matrices as (in, out)."""
    config, theirs = original.config, original.transformer
    with torch.device("meta"):
        model = cls(config.vocab_size, config.n_embd, config.n_head, config.n_layer, config.n_positions)
    state = {"words.weight": theirs.wte.weight, "positions.weight": theirs.wpe.weight}
    state |= {"last.weight": theirs.ln_f.weight, "last.bias": theirs.ln_f.bias}
    for number, block in enumerate(theirs.h):
        parts = {"first": block.ln_1, "second": block.ln_2, "out": block.attn.c_proj}
        parts |= {"up": block.mlp.c_fc, "down": block.mlp.c_proj}
        pairs = {name: (part.weight, part.bias) for name, part in parts.items()}
        fused = block.attn.c_attn
        pairs |= dict(zip("qkv", zip(fused.weight.chunk(3, 1), fused.bias.chunk(3), strict=True), strict=True))
        for name, (weight, bias) in pairs.items():
            state |= {f"blocks.{number}.{name}.weight": weight.t(), f"blocks.{number}.{name}.bias": bias}
    copies = {name: weight.detach().clone(memory_format=torch.contiguous_format) for name, weight in state.items()}
    model.load_state_dict(copies, assign=True)
    return model
