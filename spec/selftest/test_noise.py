"""Large weights are filled from a stock of random numbers, and must be as good as drawn ones."""

import pytest
import torch

from attnspec.observe.noise import normal_, uniform_


@pytest.mark.parametrize("shape", [(128, 128), (512, 512), (2048, 256), (3, 300, 400)])
def test_filled_weights_have_the_spread_that_was_asked_for_and_full_rank(shape):
    torch.manual_seed(0)
    normal, uniform = normal_(torch.empty(shape), 1, 0.5), uniform_(torch.empty(shape), -3, 1)
    assert (normal.mean(), normal.std()) == pytest.approx((1, 0.5), abs=0.02)
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((-3, -1, 1), abs=0.03)
    assert (torch.linalg.matrix_rank(normal.double()) == min(shape[-2:])).all()
    assert len(normal.flatten(0, -2).unique(dim=0)) == normal[..., 0].numel()


def test_two_matrices_differ_and_a_seed_repeats_them():
    def pair():
        torch.manual_seed(1)
        return torch.stack([normal_(torch.empty(256, 256)) for _ in range(2)])

    first, second = pair()
    assert abs((first * second).mean()) < 0.02
    assert torch.equal(pair(), pair())


def test_a_write_that_torch_refuses_is_still_refused():
    with pytest.raises(RuntimeError):
        uniform_(torch.nn.Parameter(torch.empty(256, 256)), 0, 1)
