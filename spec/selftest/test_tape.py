"""Properties of the recorder: a replay equals a real run, and a product is read as einsum computes it."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from attnspec.trace.graph import array, contraction
from attnspec.trace.tape import Tape


def write_to_a_view(x):
    x = x.clone()
    x.transpose(0, 1)[1].mul_(3)
    return x


def write_under_a_view(x):
    x = x.clone()
    view = x.flip(0).transpose(1, 2)
    x[:, 0] = x[:, 1].tanh()
    return x + view.transpose(1, 2)


def add_in_place(x):
    y = x * 1
    y += x.roll(1, 2)
    return y


STEPS = [
    write_to_a_view,
    write_under_a_view,
    add_in_place,
    lambda x: x.transpose(1, 2).reshape(x.shape),
    lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda x: x.softmax(1) * x.new_ones(x.shape),
    lambda x: torch.autograd.Variable(x.detach()).type_as(x),
    lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x: x - x.max(-1, keepdim=True).values,
]


def recorded(function, **inputs):
    tape = Tape("test").start(None)
    for name, tensor in inputs.items():
        tape.add_input(name, tensor)
    with tape:
        result = function(*inputs.values())
    return tape, tape.node(result)


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=6))
def test_a_replay_on_another_input_equals_a_real_run(steps):
    def program(x):
        for step in steps:
            x = step(x)
        return x

    first, second = torch.randn(2, 3, 5, 4, generator=torch.Generator().manual_seed(0))
    tape, end = recorded(program, x=first.clone())
    np.testing.assert_allclose(array(end.value), array(program(first.clone())), atol=1e-4)
    (replayed,) = tape.replay({tape.inputs["x"]: second}, [end])
    np.testing.assert_allclose(array(replayed), array(program(second.clone())), atol=1e-4)


@given(st.permutations("bhic"), st.permutations("bhjc"), st.permutations("bhij"), st.sampled_from(["", "b", "h"]))
def test_a_product_in_any_order_of_axes_is_read_as_groups_of_matrices(left, right, out, broadcast):
    sizes = dict(zip("bhijc", (2, 3, 4, 5, 6), strict=True))
    q = torch.randn([sizes[axis] for axis in left])
    k = torch.randn([1 if axis == broadcast else sizes[axis] for axis in right])
    equation = f"{''.join(left)},{''.join(right)}->{''.join(out)}"
    _, node = recorded(lambda q, k: torch.einsum(equation, q, k), q=q, k=k)
    form = contraction(node)
    rows, columns = array(q).ravel()[form.in_left], array(k).ravel()[form.in_right]
    np.testing.assert_allclose(array(node.value).ravel()[form.in_result], rows @ columns.swapaxes(1, 2), atol=1e-4)
