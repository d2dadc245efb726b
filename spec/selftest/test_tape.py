"""Properties of the recorder: a replay equals a real run, and a product is read as einsum computes it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attnspec.observe.snapshots import Snapshot
from attnspec.trace.errors import Unreadable, is_refusal
from attnspec.trace.graph import array
from attnspec.trace.products import contraction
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
    tape = Tape("test")
    return tape, tape.record(function, **inputs).results[0]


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


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_same(observed, expected):
    np.testing.assert_allclose(array(observed), array(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (lambda x: torch.linalg.matmul(x, x).bmm(x), "matmul matmul"),
        (lambda x: torch.special.softmax(x, -1), "softmax"),
        (lambda x: torch.special.expit(x), "sigmoid"),
        (lambda x: x.ravel().view_as(x).flatten(1), "reshape reshape reshape"),
        (lambda x: 1 - torch.multiply(x, 2).divide(3).true_divide_(4), "mul div div sub"),
        (lambda x: x.swapdims(0, 1).mT.movedim(0, 2), "transpose transpose transpose"),
        (lambda x: torch.hstack([torch.concat([x, x]), x.tile(2, 1, 1)]), "cat repeat cat"),
        (lambda x: torch.linalg.vector_norm(x, dim=-1).amax(-1), "norm max"),
        (lambda x: torch.nn.functional.softmin(x, -1), "neg softmax"),
        (lambda x: torch.linalg.vecdot(x, x), "mul sum"),
        (lambda x: x.view(size=(3, 9)), "view"),
    ],
)
def test_other_spellings_are_recorded_as_the_usual_ones(function, ops):
    tape, end = recorded(function, x=noise(3, 3, 3))
    assert [node.op for node in tape.nodes[1:]] == ops.split()
    other = noise(3, 3, 3, seed=1)
    assert_same(tape.replay({tape.inputs["x"]: other}, [end])[0], function(other))


def hide_the_first_key(mask):
    mask = mask.clone()
    mask[:, 1:, 0] = 0
    return mask


MASK_STEPS = [
    hide_the_first_key,
    lambda mask: mask == 0,
    lambda mask: mask.float(),
    lambda mask: mask.long().tril().transpose(1, 2),
    lambda mask: mask.bool() & mask.bool().any(1, keepdim=True),
    lambda mask: mask.cumsum(-1) > 1,
]
MASKINGS = [
    lambda x, mask: (x @ x.mT).masked_fill(mask == 0, -1e9).softmax(-1) @ x,
    lambda x, mask: (x @ x.mT + (mask.float() - 1) * 1e2).softmax(-1) @ x,
    lambda x, mask: torch.where(mask.bool(), x @ x.mT, -1e9).softmax(-1) @ x,
    lambda x, mask: torch.nn.functional.scaled_dot_product_attention(x, x, x, mask.bool()),
]


@given(st.lists(st.sampled_from(MASK_STEPS), max_size=4), st.sampled_from(MASKINGS), st.integers(1, 99))
def test_a_replay_with_another_mask_equals_a_real_run(steps, attend, seed):
    def program(x, mask):
        for step in steps:
            mask = step(mask)
        return attend(x, mask)

    tape, end = recorded(program, x=noise(2, 5, 4), mask=noise(2, 5, 5) > 0)
    x, mask = noise(2, 5, 4, seed=seed), noise(2, 5, 5, seed=seed) > 0
    assert_same(tape.replay({tape.inputs["x"]: x, tape.inputs["mask"]: mask}, [end])[0], program(x, mask))


def test_a_replay_with_other_tokens_remakes_their_padding_mask():
    table, tokens = noise(5, 4), torch.tensor([[3, 0, 0]])

    def program(tokens):
        return table[tokens].masked_fill((tokens == 0)[..., None], 7)

    tape, end = recorded(program, tokens=torch.tensor([[1, 2, 0]]))
    assert_same(tape.replay({tape.inputs["tokens"]: tokens}, [end])[0], program(tokens))


class Remembering(torch.nn.Module):
    """Attends to all that it has been given, which it keeps in one of three ways."""

    def __init__(self, way):
        super().__init__()
        self.way, self.kept, self.length = way, torch.zeros(2, 0, 4), 0
        self.register_buffer("slots", torch.zeros(2, 12, 4))

    def forward(self, x, past):
        start, self.length = self.length, self.length + x.size(1)
        if self.way == "buffer":
            self.slots[:, start : self.length] += x
            keys = self.slots[:, : self.length]
        else:
            keys = self.kept = torch.cat([past if start and self.way == "argument" else self.kept, x], 1)
        return (x @ keys.mT).softmax(-1) @ keys, keys


@given(st.sampled_from(["argument", "attribute", "buffer"]), st.lists(st.integers(1, 3), min_size=2, max_size=4))
def test_a_replay_of_several_calls_carries_their_state(way, lengths):
    tape, taped, real = Tape("test"), Remembering(way), Remembering(way)
    given, taped_past, real_past = {}, None, None
    for seed, length in enumerate(lengths):
        turn = tape.record(lambda module, x, past: module(x, past), taped, x=noise(2, length, 4), past=taped_past)
        taped_past = turn.returned[1]
        given[turn.inputs["x"]] = other = noise(2, length, 4, seed=seed + 1)
        expected, real_past = real(other, real_past)
    assert_same(tape.replay(given, turn.results[:1])[0], expected)
    assert [call.module for call in tape.stack.calls if call.caller is tape.stack.root] == [taped] * len(lengths)


def test_each_call_is_replayed_with_the_weights_that_it_had():
    tape, weight = Tape("test"), torch.nn.Parameter(noise(4, 4))

    def update(output):
        output.sum().backward()
        with torch.no_grad():
            weight.sub_(weight.grad)

    before = tape.record(lambda x: x @ weight, x=noise(3, 4))
    tape.record(update, before.returned)
    after = tape.record(lambda x: x @ weight, x=noise(3, 4))
    for turn, expected in ((before, noise(4, 4)), (after, weight)):
        assert_same(tape.replay({turn.inputs["x"]: torch.eye(4)}, turn.results)[0], expected)


def test_a_change_between_calls_that_was_not_recorded_is_refused():
    tape, weight = Tape("test"), noise(4, 4)
    tape.record(lambda x: x @ weight, x=noise(3, 4))
    weight += 1
    with pytest.raises(Unreadable, match="changed between"):
        tape.record(lambda x: x @ weight, x=noise(3, 4))


def test_a_view_is_remedied_only_where_a_reshape_would_do():
    tape, end = recorded(lambda x: x.T.view(-1), x=noise(2, 3))
    assert len(tape.views) == 1 and end.shape == (6,)
    with pytest.raises(RuntimeError):
        recorded(lambda x: x.T.view(5), x=noise(2, 3))


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls nested tensors a prototype
def test_a_failure_of_the_recorder_is_not_the_users():
    with pytest.raises(Unreadable, match="attnspec's recorder"):
        recorded(lambda x: torch.nested.as_nested_tensor([x, x[:1]]).sin(), x=noise(2, 3))


@pytest.mark.parametrize(("size", "refused"), [(0, True), (1, False)])
def test_only_the_authors_own_raise_is_a_refusal(size, refused):
    def program():
        raised = torch.ones(2).view(size) if size else None  # a line that merely starts like a `raise`
        raise ValueError(raised)

    with pytest.raises((ValueError, RuntimeError)) as caught:
        program()
    assert is_refusal(caught.value) == refused


def test_a_later_write_to_a_buffer_leaves_the_record_as_it_was():
    bias = torch.zeros(3)
    (result,) = Tape("code").record(lambda x: x + bias, x=torch.ones(3)).results
    bias += 1  # as a router's balancing does, in a later call in training mode
    assert torch.equal(result.again(lambda node: node.value), result.value)


def test_a_snapshot_restores_a_record_that_refuses_update():
    class Record(dict):
        def update(self, other):
            raise TypeError

    module = torch.nn.Identity()
    module.record = Record(steps=0)
    snapshot = Snapshot(module)
    module.record["steps"], module.record["scores"] = 1, torch.ones(2)
    snapshot.restore()
    assert module.record == {"steps": 0}
