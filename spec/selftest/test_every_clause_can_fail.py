"""Each clause on torch code is broken by some plant, and is not broken by the program without that plant."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from attnspec.checker import check_target
from attnspec.result import Options
from attnspec.rules import catalogue
from attnspec.subject import TORCH_KINDS
from commands import failures, make_spec
from planted import cases, planted

CASES = {str(case): case for case in cases()}


def edit(program, tag, *edits):
    """Add a plant that no TOML file has, and give its name. `edits` are old and new texts, in turn."""
    right = CASES[f"{program}:correct"]
    wrong = planted(program, right.source, {tag: {"edits": list(zip(edits[::2], edits[1::2], strict=True))}})
    assert CASES.setdefault(str(wrong), wrong) is wrong
    return str(wrong)


ROOT_D_K = "/ math.sqrt(self.d_k)"
EMBEDDED = "self.wte(idx) + self.wpe(pos)"
MIXTURE = """class Mixture(nn.Module):
    def __init__(self, d, d_ff):
        super().__init__()
        self.router = nn.Linear(d, 3)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(d, d_ff), nn.ReLU(), nn.Linear(d_ff, d)) for _ in range(3))

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).topk(2)
        return sum((gates * (chosen == n)).sum(-1, keepdim=True) * expert(x) for n, expert in enumerate(self.experts))


"""
EXPERTS = edit(
    "models/encoder_layer",
    "experts",
    *("class EncoderLayer", MIXTURE + "class EncoderLayer"),
    *(
        "self.dense1, self.dense2 = nn.Linear(embed_dim, ff_dim), nn.Linear(ff_dim, embed_dim)",
        "self.ffn = Mixture(embed_dim, ff_dim)",
    ),
    *("self.dense2(self.dense1(out1).relu())", "self.ffn(out1)"),
)
PLANTS = {
    "attention.scale": "attention/separate:scale-d-model",
    "attention.variance": "attention/separate:scale-d-model",
    "attention.no-bias": edit("attention/separate", "bias", ROOT_D_K, f"{ROOT_D_K} + 0.5 * torch.arange(K.size(2))"),
    "attention.softmax": "attention/head_unbatched:softmax-axis",
    "attention.weights": "attention/separate:scale-after-softmax",
    "attention.value": "attention/separate:unexplained_softmax-twice",
    "attention.permutation": "attention/interleaved:heads-merge",
    "attention.samples": "attention/fused_kvq:softmax-axis_batch",
    "attention.stable": "attention/function_by_hand:softmax-unstable",
    "cache.steps": "decoders/passed:cache-causal-top-left",
    "cache.chunks": "decoders/buffers:cache-single-steps-only",
    "cache.reset": "decoders/held:cache-not-reset_loop",
    "decoding.whole-pass": "decoders/held:tokens-fed-twice",
    "decoding.left-padding": "decoders/returned:positions-count-padding",
    "dropout.evaluation": "models/feed_forward:dropout-in-eval",
    "dropout.training": "attention/separate:dropout-stuck-off",
    "dropout.sub-layers": edit("models/encoder_layer", "undropped", "self.dropout1(attn_output)", "attn_output"),
    "dropout.embeddings": edit("models/gpt", "undropped", f"self.emb_drop({EMBEDDED})", EMBEDDED),
    "embedding.scale": "models/tutorial:embedding-scale-wrong",
    "embedding.no-norm": edit("models/gpt", "normed", EMBEDDED, f"F.layer_norm({EMBEDDED}, (self.config.n_embd,))"),
    "embedding.tied": edit("models/gpt", "untied", "self.lm_head.weight = self.wte.weight", "pass"),
    "embedding.logits": "models/tutorial:logits-scaled",
    "embedding.no-softmax": "models/gpt:output-is-probabilities",
    "positions.added": "models/gpt:pe-not-added",
    "positions.sinusoids": "models/positions_module:pe-base",
    "positions.linear": "models/positions_module:unexplained_two-sines",
    "positions.buffer": "models/positions_module:pe-not-buffer",
    "positions.odd-width": "models/positions_module:pe-odd-width",
    "ffn.relu": "models/feed_forward:ffn-other-activation",
    "ffn.one-network": EXPERTS,
    "ffn.position-wise": edit("models/encoder_layer", "mixed", "(out1).relu()", "(out1).relu().cumsum(1)"),
    "ffn.gate": "experts/grouped:gate-added",
    "experts.tokens": "experts/grouped:experts-mix-tokens_unsorted-weights",
    "experts.router": "experts/switch:experts-unweighted",
    "experts.sum": "experts/grouped:experts-overwritten_repeated-rows",
    "experts.weights": "experts/grouped:experts-raw-scores",
    "patches.regions": "images/convolved:patches-scrambled_view",
    "patches.positions": "images/convolved:pe-shared",
    "patches.same-positions": "images/convolved:pe-per-sample",
    "patches.samples": "images/convolved:samples-mixed_first-sample",
    "gradients.registered": "attention/head_unbatched:parameters-unregistered",
    "gradients.used": "attention/raw_parameters:parameters-unused",
    "gradients.whole": "attention/raw_parameters:gradient-cut",
    "gradients.backward": "attention/residual_inside:state-mutated",
    "heads.projections": "attention/interleaved:projection-nonlinear",
    "heads.inputs": "attention/raw_parameters:qkv-mixed-up",
    "heads.split": "attention/interleaved:heads-split",
    "heads.own-matrices": "attention/config_object:heads-share-projection",
    "heads.concat": "attention/interleaved:heads-merge",
    "heads.output": "attention/separate:output-projection-missing",
    "heads.plain-output": "rotary/complex_pairs:heads-gated",
    "heads.position-wise": edit("rotary/halves_normed", "across", "self.k_norm(k)", "F.normalize(k, dim=2)"),
    "heads.groups": "rotary/halves_normed:groups-differ",
    "rotary.position": "rotary/complex_pairs:rope-axis",
    "rotary.distance": "rotary/halves_normed:rope-qk-differ",
    "rotary.lengths": "rotary/halves_normed:rope-sign",
    "rotary.values": "rotary/complex_pairs:rope-on-values",
    "rotary.frequencies": "rotary/halves_normed:rope-frequencies-equal",
    "rotary.precision": "rotary/halves_normed:rope-angles-half",
    "heads.value": "attention/separate:unexplained_softmax-twice",
    "heads.widths": "attention/head_single:dk-dv-confused",
    "heads.lengths": "attention/folded_by_sample:crash_query-length",
    "layer.order": edit("models/encoder_layer", "stale", "self.dense1(out1)", "self.dense1(inputs)"),
    "layer.residual": "models/encoder_layer:norm-on-branch",
    "layer.norm": "models/encoder_layer:norm-on-branch",
    "layer.one-norm": edit(
        "models/encoder_layer",
        "twice",
        "        ffn_output = ",
        "        out1 = self.layernorm2(out1)\n        ffn_output = ",
    ),
    "stack.chained": "models/bert:layers-not-chained",
    "stack.own-parameters": "models/gpt:layers-shared",
    "stack.no-final-norm": "models/torch_layers:final-norm",
    "stack.cross-attention": "models/decoder_layer:cross-attention-wiring",
    "mask.built-in": "attention/dict_config:causal-hides-self",
    "mask.whole-source": edit(
        "models/tutorial",
        "causal-source",
        "layer(memory, src_mask)",
        "layer(memory, src_mask.expand(-1, 1, src.size(1), -1).tril())",
    ),
    "mask.causal": "attention/function_einsum:causal-missing",
    "mask.given": "attention/function_plain:mask-ignored",
    "mask.zero-weight": "attention/heads_globals:mask-multiplied",
    "mask.padding": "models/bert:no-padding-mask",
    "mask.padded-keys": "models/tutorial:padding-on-queries",
    "mask.empty-row": "attention/function_plain:empty-row-nan",
    "mask.half": "attention/function_plain:fill-overflows-half",
    "mask.builder": "models/mask_builders:causal-sees-future",
    "model.runs": "models/encoder_layer:crash",
    "model.products": "attention/raw_parameters:unexplained_keys-summed-out",
    "model.view": "attention/separate:view-after-transpose",
    "model.device": "attention/raw_parameters:device-hard-coded",
    "model.any-length": "attention/heads_globals:length-hard-coded",
    "model.any-batch": edit("attention/separate", "batch", "x.view(x.size(0), -1,", "x.view(3, x.size(1),"),
    "model.trains": edit("models/gpt", "trains", "self.blocks(x)", "self.blocks(x.mT if self.training else x)"),
    "model.one-sample": edit("models/gpt", "one-sample", "self.blocks(x)", "self.blocks(x.squeeze(0))"),
    "model.one-position": edit("models/gpt", "one-position", "self.blocks(x)", "self.blocks(x.squeeze(1))"),
    "model.longest": edit("models/gpt", "longest", "self.wpe(pos)", "self.wpe(pos + 1)"),
    "mask.training": edit("models/gpt", "peeks", "is_causal=True", "is_causal=not self.training"),
    "model.finite": edit("models/gpt", "root", "self.ln_f(self.blocks(x))", "self.ln_f(self.blocks(x)).sqrt()"),
    "model.causal": edit("models/gpt", "looks-ahead", "self.blocks(x)", "self.blocks(x + x.flip(1))"),
    "model.source": "models/decoder_layer:cross-attention-wiring",
    "model.padding": "models/bert:padding-leaks_on-queries",
    "model.samples": edit("models/gpt", "centred", "self.blocks(x)", "self.blocks(x - x.mean(0))"),
    "model.order": edit("models/bert", "unordered", " + self.position[:, : input_ids.size(1)]", ""),
    "model.stateless": "attention/function_plain:state-mutated",
    "norm.value": "models/layer_norm:norm-axis_batch",
    "norm.rms": "experts/switch:rms-wrong_multiplied",
    "norm.epsilon": "models/layer_norm:norm-no-epsilon",
    "shapes.table": edit(
        "attention/separate",
        "pooled",
        "self.W_k(key))",
        "self.W_k(key))[:, :, 1:]",
        "self.W_v(value))",
        "self.W_v(value))[:, :, 1:]",
        "mask == 0",
        "mask[..., 1:] == 0",
    ),
}

# Right at the sizes that `attnspec check` uses, and wrong with more heads.
FEW_HEADS = edit(
    "attention/residual_inside",
    "few-heads",
    "        self.n_head, self.d_k, self.d_v = n_head, d_k, d_v\n",
    "        n_head = min(n_head, 4)\n        self.n_head, self.d_k, self.d_v = n_head, d_k, d_v\n",
)
UNDER_PYTEST = {
    "shapes.tutorials": FEW_HEADS,
    "shapes.any-size": FEW_HEADS,
    "mask.attention-grids": "attention/function_plain:mask-ignored",
    "mask.model-grids": "models/tutorial:causal-sees-future",
}

# Each of these files takes its clauses from the catalogue, so that a new clause needs a new fault there.
ELSEWHERE = {
    "test_porting_functions.py": {"function"},
    "test_library_faults.py": {"library"},
    "test_training_faults.py": {"schedule", "loss", "cache", "search"},
    "test_watched_faults.py": {"batch", "labels", "updates", "sentence", "script"},
    "test_gateway_faults.py": {"client", "config"},
    "test_required_parts.py": {"requirement"},
}
# These do not: their faults are written out one by one, for these clauses.
ONE_BY_ONE = {
    "test_porting_kernels.py": {"kernel.answers", "kernel.rows", "kernel.dependence", "kernel.half-fill"},
    "test_library_faults.py": {"training.learns"},
}


@cache
def statuses(name):
    """Of the clauses that have a plant in this program."""
    case = CASES[name]
    select = tuple(id for id, plant in PLANTS.items() if CASES[plant].program == case.program)
    with TemporaryDirectory() as folder:
        return check_target(str(case.write(folder)), Options(select=select)).clauses


def test_the_tables_cover_the_catalogue():
    clauses = [clause for clause in catalogue().values() if clause.kind in TORCH_KINDS]
    assert PLANTS.keys() == {clause.id for clause in clauses if not clause.needs_pytest}
    assert UNDER_PYTEST.keys() == {clause.id for clause in clauses if clause.needs_pytest}


def test_every_other_clause_on_a_part_has_its_fault_elsewhere():
    kinds = {None, *TORCH_KINDS}.union(*ELSEWHERE.values())
    assert {id for id, clause in catalogue().items() if clause.kind not in kinds} == set().union(*ONE_BY_ONE.values())
    for file, names in (*ELSEWHERE.items(), *ONE_BY_ONE.items()):
        text = Path(__file__).with_name(file).read_text("utf-8")
        assert all(f'"{name}"' in text for name in names), file


@pytest.mark.parametrize("id", PLANTS)
def test_its_plant_breaks_a_clause(id):
    assert statuses(PLANTS[id]).get(id) == "broken"
    assert statuses(f"{CASES[PLANTS[id]].program}:correct").get(id, "passed") == "passed"


@pytest.mark.parametrize("id", UNDER_PYTEST)
def test_its_plant_breaks_a_clause_that_needs_pytest(id, tmp_path):
    done = make_spec(CASES[UNDER_PYTEST[id]].write(tmp_path), "-k", id, "--junitxml", tmp_path / "out.xml")
    found = failures(tmp_path / "out.xml")
    assert done.returncode == 1 and found, done.stdout
    assert all(id in name and " unexplained: " in text for name, text in found.items()), done.stdout
    assert ("'h': 5" in done.stdout) == (id == "shapes.any-size"), "Hypothesis's example should be shown"


@pytest.mark.parametrize("program", sorted({CASES[plant].program for plant in UNDER_PYTEST.values()}))
def test_without_its_plant_a_program_passes_the_clauses_that_need_pytest(program, tmp_path):
    ids = [id for id, plant in UNDER_PYTEST.items() if CASES[plant].program == program]
    done = make_spec(CASES[f"{program}:correct"].write(tmp_path), "-k", " or ".join(ids))
    assert done.returncode == 0 and " passed" in done.stdout and " skipped" not in done.stdout, done.stdout
