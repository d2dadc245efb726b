"""Hugging Face models as targets: by class, as instances, and from a saved folder."""

import json

import pytest
import torch
import transformers as hf

import attnspec
from attnspec.checker import inventory_of
from attnspec.loader import LoadError
from planted import check, reported

GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "activation_function": "relu"}
BROUGHT = "import torch\nopen(__file__ + '.ran', 'w')\nclass Attention(torch.nn.Module): ...\n"
SUBCLASS = """
import torch.nn.functional as F
from transformers import GPT2LMHeadModel
from transformers.models.gpt2.modeling_gpt2 import GPT2Attention


class Attention(GPT2Attention):
    def forward(self, x, attention_mask=None, **kwargs):
        q, k, v = (each.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for each in self.c_attn(x).chunk(3, -1))
        heads = F.scaled_dot_product_attention(q, k, v, attention_mask)
        return self.c_proj(heads.transpose(1, 2).flatten(2)), None


class Mine(GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        for block in self.transformer.h:
            block.attn = Attention(config)
"""


def offers(target):
    with inventory_of(str(target)) as inventory:
        return list(inventory.offers())


def saved(folder, **fields):
    (folder / "config.json").write_text(json.dumps(GPT2 | fields))
    return folder


def test_a_class_is_checked_with_the_fields_that_are_given():
    result = check("transformers:LlamaForCausalLM(num_key_value_heads=8, tie_word_embeddings=True)")
    assert result.verdict == "pass"
    assert "grouped-query" in reported(result, "variant") and "embedding-untied" not in reported(result, "variant")
    assert result.clauses["mask.causal"] == "passed"
    assert not result.not_run and not result.not_covered


def test_an_encoder_decoder_gets_both_sequences_and_both_masks():
    sizes = {"d_model": 32, "d_kv": 8, "num_heads": 4, "d_ff": 48, "num_layers": 1, "vocab_size": 50}
    result = attnspec.check(hf.T5ForConditionalGeneration(hf.T5Config(**sizes)))
    assert result.verdict == "pass"
    assert {"stack.cross-attention", "mask.causal", "mask.whole-source", "model.padding"} <= result.clauses.keys()


def test_a_subclass_is_held_to_be_causal_when_the_library_passes_no_mask(tmp_path):
    (tmp_path / "model.py").write_text(SUBCLASS)
    faults = [each for each in check(f"{tmp_path}/model.py:Mine").findings if each.level == "fault"]
    assert [(fault.cause, fault.line) for fault in faults] == [("causal-missing", 10)]


def test_a_model_that_generates_by_filling_a_blank_need_not_be_causal():
    (offer,) = offers("transformers:XLNetLMHeadModel")
    assert not offer.recipe.causal


def test_a_large_instance_is_rebuilt_only_if_nothing_was_done_to_it():
    def assumed():
        return attnspec.check(model, select="attention.scale").components[0].assumed

    model = hf.GPT2Model(hf.GPT2Config(n_embd=48, n_head=4, n_layer=1))
    assert assumed().startswith("attnspec.small(")
    model.h[0].attn.is_causal = False
    assert assumed().startswith("attnspec.copied(")


def test_a_misspelt_field_is_refused():
    with pytest.raises(TypeError, match="has no field `attention_bais`"):
        attnspec.small(hf.Qwen2Model, attention_bais=True)
    attnspec.small(hf.Qwen2Model, rope_theta=500.0, head_dim=64)  # one is converted, and only the model reads the other


def test_shrinking_keeps_the_design():
    config = attnspec.small(hf.DeepseekV3ForCausalLM).config
    assert config.num_hidden_layers == config.first_k_dense_replace + 1  # so that one layer has experts
    assert config.qk_head_dim == config.qk_nope_head_dim + config.qk_rope_head_dim
    config = attnspec.small(hf.Gemma3ForCausalLM).config
    assert config.layer_types == ["sliding_attention"] * 5 + ["full_attention"]
    assert config.query_pre_attn_scalar == config.head_dim != config.hidden_size // config.num_attention_heads
    assert 1 < config.num_key_value_heads < config.num_attention_heads


def test_a_saved_folder_is_checked_by_its_config(tmp_path):
    result = check(saved(tmp_path))
    assert result.verdict == "pass" and "ffn-other-activation" not in reported(result, "variant")


def test_saved_weights_are_offered_at_their_own_size(tmp_path):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_head=2, n_layer=3, vocab_size=50))
    model.save_pretrained(tmp_path)
    assert torch.equal(offers(tmp_path)[0].trained().lm_head.weight, model.lm_head.weight)


def test_code_that_comes_with_a_saved_model_is_not_run_and_not_passed(tmp_path):
    (saved(tmp_path, auto_map={"AutoModel": "modeling.Attention"}) / "modeling.py").write_text(BROUGHT)
    *_, brought = offers(tmp_path)
    assert "modeling.py" in brought.name and "name the file" in brought.reason
    assert not any(isinstance(offer, attnspec.unchecked) for offer in offers(tmp_path / "config.json"))
    with pytest.raises(LoadError, match=r"`Stranger`, which transformers \S+ does not have"):
        offers(saved(tmp_path, architectures=["Stranger"], auto_map={"AutoModel": "modeling.Attention"}))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "modeling.py"]


def test_a_project_with_a_config_is_still_checked_by_its_code(tmp_path):
    (saved(tmp_path) / "model.py").write_text(BROUGHT)
    with inventory_of(str(tmp_path)) as inventory:
        assert [entry.__file__ for entry in inventory.program.entries] == [str(tmp_path / "model.py")]


def test_a_config_cannot_ask_for_a_kernel_from_the_hub(tmp_path):
    model = attnspec.small(saved(tmp_path, attn_implementation="someone/kernel"))
    assert model.config._attn_implementation == "sdpa"


def test_a_feed_forward_on_flattened_rows_is_checked():
    assert reported(check("transformers:OPTForCausalLM(activation_function='linear')"), "fault") == [
        "ffn-no-activation"
    ]


def test_layers_inside_decorators_and_groups_are_one_stack():
    variants = reported(check("transformers:AlbertForMaskedLM"), "variant")
    assert "layers-shared" in variants and "logits-scaled" not in variants


def test_a_tower_that_the_call_leaves_out_is_offered_too():
    names = [offer.recipe.name for offer in offers("transformers:LlavaModel") if hasattr(offer, "recipe")]
    assert names == ["LlavaModel", "CLIPVisionModel"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("ViTModel", id="images"),
        pytest.param("WhisperModel(encoder_layers=1, decoder_layers=1)", id="audio of a fixed length"),
        pytest.param("GPTNeoXJapaneseModel(num_hidden_layers=1)", id="a bias that is expanded and added later"),
        pytest.param("Llama4TextModel(num_hidden_layers=1)", id="experts that are given blanked positions"),
    ],
)
def test_a_correct_model_passes(name):
    assert check(f"transformers:{name}").verdict == "pass"


@pytest.mark.parametrize(("name", "reason"), [("JetMoeModel", "a router chooses"), ("MobileBertModel", "a bottleneck")])
def test_projections_of_another_design_are_not_judged(name, reason):
    result = check(f"transformers:{name}")
    assert result.verdict == "incomplete" and reason in result.components[0].reason


@pytest.mark.parametrize(
    "text", ['{"model_type":', "[]", '{"model_type": ["x"]}', '{"auto_map": 1, "architectures": 5}']
)
def test_a_malformed_config_is_refused(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(LoadError, match=r"config\.json"):
        offers(tmp_path / "config.json")


def test_a_config_may_be_a_link_as_in_the_hubs_cache(tmp_path):
    (saved(tmp_path) / "config.json").rename(tmp_path / "blob")
    (tmp_path / "config.json").symlink_to("blob")
    assert offers(tmp_path / "config.json")[0].recipe.name == "GPT2LMHeadModel"
