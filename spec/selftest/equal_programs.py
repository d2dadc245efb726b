"""Whether two programs compute the same, found by running both in plain torch. No clause has a part in it."""

from collections.abc import Iterator
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from attnspec.adapter import TorchComponent
from attnspec.checker import inventory_of
from attnspec.cli.bind import _adapter
from attnspec.decoder_offer import DecoderOffer
from attnspec.observe.members import members
from attnspec.observe.specimen import as_tensors, overridden, wanted_by
from attnspec.paper.cases import Sizes, case
from attnspec.trace.tape import tensors_in

# Each call's scenario, padding id, and whether it is in training mode. They are made in turn on one instance.
CALLS = [("open", 0, False), *(("masked", pad, False) for pad in (0, 1, 2)), ("open", 0, True), ("open", 0, False)]


def adapter_for(source):
    with TemporaryDirectory() as folder, chdir(folder):
        Path("model.py").write_text(source, "utf-8")
        return _adapter("model.py")[0]


def compute_the_same(original, adapter, others):
    """For each of the other sources. All are built and called as the original's adapter says."""
    with TemporaryDirectory() as folder, chdir(folder):
        Path("adapter.py").write_text(adapter, "utf-8")
        answers = [True] * len(others)
        for resize in (lambda sizes: sizes, lambda sizes: sizes.unequal_widths()[0]):
            for has_gradients in (True, False):  # `flex_attention` gives none on a CPU
                weights = {}
                if expected := attempt(original, resize, weights, has_gradients):
                    found = (attempt(source, resize, weights, has_gradients) for source in others)
                    answers = [was and agrees(each, expected) for was, each in zip(answers, found, strict=True)]
                    break
            else:  # few programs take d_v apart from d_k
                assert resize(Sizes()) != Sizes(), "the original computes nothing"
        return answers


def attempt(source, resize, weights, has_gradients):
    try:
        return behaviour(source, resize, weights, has_gradients)
    except Exception:  # a program may raise anything
        return []


def agrees(found, expected):
    return len(found) == len(expected) and all(map(is_close, found, expected))


def is_close(found, expected):
    if found.shape != expected.shape:
        return False
    size = expected.float().nan_to_num(0, 0, 0).abs().max() if expected.numel() else 0
    return torch.allclose(found.float(), expected.float(), rtol=1e-4, atol=1e-4 * float(size) + 1e-4, equal_nan=True)


def behaviour(source, resize, weights, has_gradients):
    Path("model.py").write_text(source, "utf-8")
    seen = []
    with inventory_of("adapter.py") as inventory:
        for number, offer in enumerate(inventory.offers()):
            if not isinstance(offer, TorchComponent | DecoderOffer):
                continue
            recipe = offer.recipe if isinstance(offer, TorchComponent) else offer.decoder.recipe
            recipe.sizes = resize(replace(recipe.sizes, vocab=max(recipe.sizes.vocab, 64)))  # for a top-k of 50
            with overridden(recipe.overrides(recipe.sizes)), torch.set_grad_enabled(has_gradients):
                built = recipe.build(recipe.sizes)
                parameters = given_weights(built, weights.setdefault(number, {}))
                is_whole = isinstance(offer, TorchComponent)
                results = passes(recipe, built, parameters) if is_whole else decodings(offer.decoder, built)
                seen += [each.detach().clone() for each in results]
    return seen


def passes(recipe, built, parameters):
    """Each call's outputs, its inputs as it left them, and the gradients of the weights and the inputs."""
    for scenario, pad, is_training in CALLS:
        if isinstance(built, nn.Module):
            built.train(is_training and recipe.trains)
            for *_, held in members(built):  # a cache that was written in place still has the last call's graph
                if isinstance(held, torch.Tensor) and not held.is_leaf:
                    held.detach_()
        inputs = as_tensors(case(recipe.sizes, scenario, {"tokens": pad, "source": pad}), wanted_by(recipe.call))
        leaves = [each for each in (*parameters, *inputs.values()) if each.requires_grad]
        torch.manual_seed(0)
        outputs = list(tensors_in(recipe.call(built, **inputs)))
        yield from (*outputs, *inputs.values(), *gradients(outputs, leaves))


@torch.no_grad()
def decodings(decoder, built):
    """The outputs through its cache, and then those of its own loops, each twice."""
    inputs = decoder.inputs(decoder.recipe.sizes)
    found = decoder.stepped(built.eval(), inputs, decoder.feed(decoder.recipe.sizes.L)) if decoder.step else []
    for generate in [*decoder.generate] * 2:
        torch.manual_seed(0)
        made = generate(built, **{name: inputs[name][:1, :3] for name in wanted_by(generate)})
        made = list(made) if isinstance(made, Iterator) else made
        found += list(tensors_in(made)) or [torch.tensor(made)]
    return found


def given_weights(built, weights):
    """The first program's are drawn and kept. A later one gets them by name, and the rest in their order."""
    named = built.named_parameters() if isinstance(built, nn.Module) else ()
    own = {name: each for name, each in named if each.requires_grad}
    if not weights:
        weights |= {name: torch.randn_like(each) * each.shape[-1] ** -0.5 for name, each in own.items()}
    renamed = [each for name, each in own.items() if name not in weights]
    parameters = [own[name] if name in own else renamed.pop(0) for name in weights]
    assert not renamed
    for parameter, value in zip(parameters, weights.values(), strict=True):
        assert parameter.shape == value.shape
        parameter.data = value.clone()
    return parameters


def gradients(outputs, leaves):
    sums = [
        (each * torch.linspace(-1, 1, each.numel()).view(each.shape)).sum() for each in outputs if each.requires_grad
    ]
    found = torch.autograd.grad(sum(sums), leaves, allow_unused=True, materialize_grads=True) if sums and leaves else ()
    return list(found)
