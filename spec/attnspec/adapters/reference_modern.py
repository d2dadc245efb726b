"""The reference's later models, described as any user's would be."""

import torch
from torch import Tensor, nn

import attnspec
from attnref import Cache, modern
from attnspec.paper.cases import Sizes


def language_model(s: Sizes) -> nn.Module:
    return modern.LanguageModel(s.vocab, d_model=32, n_heads=4, n_groups=2, n_layers=s.N, d_ff=s.d_ff)


def whole_pass(model: nn.Module, tokens: Tensor, keep: Tensor) -> object:
    return model(tokens, keep)


component = attnspec.component(language_model, name="LanguageModel", causal=True)(whole_pass)
decoder = attnspec.decoder(
    language_model,
    name="LanguageModel",
    step=lambda model, tokens, keep, cache: model(tokens, keep, cache),
    empty=lambda model, s: Cache(),
    generate=[lambda model, tokens, keep: model.generate(tokens, keep, 3)],
    pads_left=True,
)(whole_pass)


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    encoder = modern.ImageEncoder(Sizes.C, Sizes.H, Sizes.P, Sizes.d_model, Sizes.h, n_layers=1, d_ff=Sizes.d_ff)


@attnspec.component(lambda _: attnspec.copied(encoder), name="ImageEncoder")
def image_encoder(model: nn.Module, images: Tensor) -> object:
    return model(images)
