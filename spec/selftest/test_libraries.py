"""Real libraries, built small with random weights, get no fault and their own variants."""

# ruff: noqa: E501

import pytest

from planted import PROGRAMS, check, reported

HUGGING_FACE = "import attnspec\nimport transformers as hf\n\n"
ADAPTERS = {
    "marian": HUGGING_FACE
    + """
def build(s):
    sizes = dict(d_model=s.d_model, encoder_layers=s.N, decoder_layers=s.N, encoder_ffn_dim=s.d_ff, decoder_ffn_dim=s.d_ff)
    heads = dict(encoder_attention_heads=s.h, decoder_attention_heads=s.h, pad_token_id=0, decoder_start_token_id=0)
    return hf.MarianMTModel(hf.MarianConfig(vocab_size=s.vocab, activation_function="relu", scale_embedding=True, **sizes, **heads))
@attnspec.component(build)
def marian(model, source, source_keep, tokens):
    return model(source, source_keep.long(), decoder_input_ids=tokens, use_cache=False).logits
""",
    "bert": HUGGING_FACE
    + """
def build(s):
    sizes = dict(hidden_size=s.d_model, num_hidden_layers=s.N, num_attention_heads=s.h, intermediate_size=s.d_ff)
    return hf.BertModel(hf.BertConfig(vocab_size=s.vocab, **sizes), add_pooling_layer=False)
@attnspec.component(build)
def bert(model, tokens, keep):
    return model(tokens, keep.long()).last_hidden_state
""",
    "gpt2": HUGGING_FACE
    + """
def build(s):
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=s.vocab, n_embd=s.d_model, n_layer=s.N, n_head=s.h))
@attnspec.component(build, causal=True)
def gpt2(model, tokens, keep):
    return model(tokens, attention_mask=keep.long(), use_cache=False).logits
""",
    "x-transformers": """import attnspec
from x_transformers import XTransformer
def build(s):
    half = dict(num_tokens=s.vocab, depth=s.N, heads=s.h, max_seq_len=s.max_len, attn_dim_head=s.d_k)
    return XTransformer(dim=s.d_model, **{f"{side}_{key}": value for side in ("enc", "dec") for key, value in half.items()})
@attnspec.component(build)
def x_transformer(model, source, source_keep, tokens):
    memory = model.encoder(source, mask=source_keep, return_embeddings=True)
    return model.decoder.net(tokens, context=memory, context_mask=source_keep)
""",
}
MODERN = {"pe-learned", "ffn-other-activation", "embedding-unscaled"}
VARIANTS = {
    "marian": {"pe-concatenated"},
    "bert": MODERN | {"embedding-norm"},
    "gpt2": MODERN | {"pre-norm", "final-norm"},
    "x-transformers": MODERN | {"pre-norm", "final-norm", "embedding-untied"},
}


@pytest.mark.parametrize("library", ADAPTERS)
def test_a_library_passes_with_its_own_variants(library, tmp_path):
    assert len([line for line in ADAPTERS[library].splitlines() if line]) <= 10
    (tmp_path / "adapter.py").write_text(ADAPTERS[library])
    result = check(tmp_path / "adapter.py")
    assert [finding.message for finding in result.findings if finding.level == "fault"] == []
    assert [component.reason for component in result.components if not component.checked] == []
    assert result.verdict == "pass"
    assert set(reported(result, "variant")) == VARIANTS[library]
    assert {"attention.scale", "layer.residual", "model.padding", "gradients.used"} <= set(result.clauses)


def test_a_model_on_a_librarys_base_class_is_checked_whole(tmp_path):
    """The base's own methods mention recurrent and convolutional layers, which say nothing of the user's model."""
    source = (PROGRAMS / "kinds" / "translator.py").read_text("utf-8")
    source = source.replace("class Translator(nn.Module)", "class Translator(transformers.PreTrainedModel)")
    source = source.replace("pad_id=1):\n        super().__init__(", "pad_id=1):\n        super().__init__(CONFIG()")
    source = source.replace("layer(memory, src_mask)", "layer(memory, None)")
    (tmp_path / "model.py").write_text(
        f"import transformers\nCONFIG = transformers.PretrainedConfig\n{source}", "utf-8"
    )
    assert reported(check(tmp_path / "model.py"), "fault") == ["padding-leaks"]
