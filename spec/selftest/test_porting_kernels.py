"""Kernels: correct ones pass in every type, and planted faults fail in every type, by name."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnspec
from attnspec.checker import check_subject, check_target
from attnspec.paper import oracle
from attnspec.paper.tolerance import rounded
from attnspec.porting import Support, attention_kernel, multi_head_kernel
from attnspec.porting.kernel_cases import trials
from attnspec.result import Options
from attnspec.subject import Place, Subject
from ports import EXAMPLES, named

every_type = pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
SMALL = Support(max_length=33, widths=[16, 64])
sdpa = F.scaled_dot_product_attention


def plain(q, k, v, mask, fill=-math.inf, factor=1):
    scores = q @ k.transpose(-2, -1) / (factor * math.sqrt(q.size(-1)))
    return (scores if mask is None else scores.masked_fill(~mask, fill)).softmax(-1) @ v


def without_last_key(q, k, v, mask, beyond=1):
    end = -1 if k.size(2) > beyond else None
    return sdpa(q, k[:, :, :end], v[:, :, :end], None if mask is None else mask[..., :end])


def check(kernel, dtype=None, supports=SMALL, **more):
    options = Options(dtype=dtype)
    return check_subject("k", attnspec.functions(kernel=kernel, supports=supports, **more).subject(options), options)


def check_part(*parts):
    return check_subject("k", Subject(parts=[("kernel", part) for part in parts]), Options())


@every_type
@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], ids=lambda backend: backend.name)
def test_each_sdpa_back_end_on_the_cpu_passes(backend, dtype):
    with sdpa_kernel(backend):
        result = check(sdpa, dtype, Support(widths=[16, 64]))
    assert (result.verdict, result.findings) == ("pass", [])
    assert result.clauses["kernel.rows"] == result.clauses["kernel.dependence"] == "passed"


@every_type
def test_plain_pytorch_passes(dtype):
    assert check(plain, dtype, Support(max_length=129)).verdict == "pass"


def test_the_example_passes():
    result = check_target(str(EXAMPLES / "sdpa_kernel.py"), Options(strict=True))
    assert (result.verdict, [component.name for component in result.components]) == ("pass", ["masked", "causal"])


@every_type
@pytest.mark.parametrize("factor", [2**0.5, 2**-0.5])
def test_a_scale_off_by_root_two_is_named(dtype, factor):
    result = check(partial(plain, factor=factor), dtype)
    assert named(result) == ["scale-wrong"]
    assert result.clauses["kernel.rows"] == "broken"


@every_type
def test_a_dropped_last_key_is_named(dtype):
    assert named(check(without_last_key, dtype)) == ["key-dropped"]


@every_type
def test_one_key_dropped_in_1025_is_named(dtype):
    result = check(partial(without_last_key, beyond=1024), dtype, Support(masks=["none"], widths=[64], cross=False))
    assert named(result) == ["key-dropped"]
    assert "key 1024" in result.findings[0].message
    assert result.clauses["kernel.dependence"] == "broken"


def test_one_padded_key_leaking_at_a_long_length_is_named():
    def leaky(q, k, v, mask):
        return sdpa(q, k, v, mask | mask.roll(1, -1) if k.size(2) > 256 else mask)

    supports = Support(masks=["padding"], widths=[16], max_length=257)
    assert named(check(leaky, "bfloat16", supports)) == ["padding-leaks"]


@every_type
@pytest.mark.parametrize(
    ("cause", "diagonal"), [(None, 0), ("causal-sees-future", 1), ("causal-hides-self", -1), ("causal-missing", 99)]
)
def test_built_in_causality_is_judged(dtype, cause, diagonal):
    def kernel(q, k, v, mask):
        return plain(q, k, v, torch.ones(q.size(2), k.size(2), dtype=torch.bool).tril(diagonal))

    result = check(kernel, dtype, Support(masks=["none"], causal=True, widths=[16], max_length=33))
    assert named(result) == ([cause] if cause else [])


def test_float32_computed_in_half_has_lost_precision():
    assert named(check(lambda q, k, v, mask: sdpa(q.half(), k.half(), v.half(), mask).float())) == ["precision-lost"]


def test_a_fill_too_large_for_float16_is_a_hazard_that_leaves_masks_unchecked():
    result = check(partial(plain, fill=-1e9), "float16")
    assert (result.verdict, named(result)) == ("incomplete", ["fill-overflows-half"])
    assert result.clauses["kernel.half-fill"] == "broken"
    assert check(partial(plain, fill=-1e9), "bfloat16").verdict == "pass"


def test_raising_between_two_lengths_that_work_is_a_crash():
    def tiled(q, k, v, mask):
        if k.size(2) > 16:
            k = k.unflatten(2, (-1, 16)).flatten(2, 3)
        return sdpa(q, k, v, mask)

    (finding,) = check(tiled, supports=Support(widths=[16], max_length=33)).findings
    assert (finding.cause, finding.clause) == ("crash", "kernel.answers")
    assert "unflatten" in finding.source


def test_a_kernel_gets_only_what_it_supports_and_is_not_blamed_for_the_rest():
    def narrow(q, k, v, mask):
        assert (q.size(-1), q.size(1), mask, q.shape, q.dtype) == (64, 5, None, k.shape, torch.bfloat16)
        assert q.size(2) <= 20
        return sdpa(q, k, v)

    supports = Support(heads=5, widths=[64], masks=["none"], cross=False, max_length=20, dtypes=["bfloat16"])
    assert check(narrow, supports=supports).verdict == "pass"
    for result in (check(narrow, "float32", supports), check(narrow, "bfloat16")):
        assert (result.verdict, result.findings) == ("incomplete", [])


def test_another_layout_is_not_checked():
    result = check(lambda *inputs: sdpa(*inputs).transpose(1, 2))
    assert (result.verdict, result.findings) == ("incomplete", [])


def test_random_outputs_are_not_taken_for_a_leak():
    assert named(check(partial(sdpa, dropout_p=0.1))) == ["unexplained"]


def test_a_numpy_kernel_runs_in_numpys_types():
    assert check(oracle.attention, "float16", Support(masks=["any"], max_length=17), arrays="numpy").verdict == "pass"


def test_a_device_that_is_not_there_leaves_the_kernel_unchecked():
    options = Options(device="cuda:99")
    result = check_subject("k", attnspec.functions(kernel=sdpa).subject(options), options)
    assert result.verdict == check_part(attention_kernel(Place("k"), sdpa, SMALL, options)).verdict == "incomplete"
    assert "cuda:99" in result.components[0].reason


def test_a_type_makes_kernels_of_plain_functions():
    offer = attnspec.functions(attention=oracle.attention, multi_head=oracle.multi_head)
    assert not offer.subject(Options()).of("kernel")
    assert len(offer.subject(Options(dtype="float32")).of("kernel")) == 2


def test_the_lengths_lie_on_both_sides_of_each_tile_edge():
    for masking in ("none", "causal", "padding", "any"):
        lengths = {trial.l_k for trial in trials(Support()) if trial.masking == masking}
        assert {edge + step for edge in (16, 32, 64, 128, 256, 512, 1024) for step in (-1, 0, 1)} <= lengths


@pytest.mark.parametrize(
    "given", [{"masks": "none"}, {"widths": 64}, {"widths": []}, {"heads": 0}, {"max_length": 1}, {"dtypes": ["fp16"]}]
)
def test_a_malformed_support_is_refused(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        Support(**given)


def module_kernel(dtype, attend, supports, **more):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal((24, 24)) / 24**0.5 for _ in range(4)] + [*random.standard_normal((4, 24))]
    weights = oracle.Weights(*(rounded(array, dtype) for array in arrays))
    w = oracle.Weights(*(torch.tensor(array, dtype=getattr(torch, dtype)) for array in weights))

    def module(x, memory, mask):
        assert supports.cross or memory is x
        q, k, v = x @ w.w_q + w.b_q, memory @ w.w_k + w.b_k, memory @ w.w_v + w.b_v
        heads = attend(*(y.unflatten(-1, (4, 6)).transpose(1, 2) for y in (q, k, v)), mask)
        return heads.transpose(1, 2).flatten(2) @ w.w_o + w.b_o

    return multi_head_kernel(Place("module"), module, weights, 4, supports, Options(dtype=dtype), **more)


@every_type
@pytest.mark.parametrize("cross", [True, False])
def test_a_multi_head_module_is_judged_as_a_kernel(dtype, cross):
    supports = Support(max_length=33, cross=cross)
    assert check_part(module_kernel(dtype, plain, supports)).verdict == "pass"
    assert named(check_part(module_kernel(dtype, partial(plain, factor=2**0.5), supports))) == ["scale-wrong"]
    assert named(check_part(module_kernel(dtype, without_last_key, supports))) == ["key-dropped"]


def test_a_module_that_drops_one_key_in_1025_is_named_in_bfloat16():
    part = module_kernel("bfloat16", partial(without_last_key, beyond=1024), Support(masks=["none"], cross=False))
    assert named(check_part(part)) == ["key-dropped"]


def test_a_deferring_kernel_speaks_only_when_nothing_else_has_failed():
    deferring = module_kernel("float32", without_last_key, SMALL, defer=True)
    unscaled = attention_kernel(Place("other"), partial(sdpa, scale=1.0), SMALL, Options())
    assert named(check_part(deferring)) == ["key-dropped"]
    assert named(check_part(deferring, unscaled)) == ["scale-missing"]


@every_type
@given(x=st.floats(2**-13, 2**15, width=32))
def test_rounding_is_torchs(dtype, x):
    assert rounded(np.array([x, -x]), dtype).tolist() == torch.tensor([x, -x]).to(getattr(torch, dtype)).tolist()
