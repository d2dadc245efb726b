"""Caches and decoding loops: correct ones are found and pass, and each mistake is named once, on its line."""

import pytest

from attnspec.checker import inventory_of
from planted import cases, check, fully_bound, miss, planted, reported

CASES = {str(case): case for case in cases("decoders")}


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_the_planted_one(name, tmp_path):
    case = CASES[name]
    result = check(case.write(tmp_path))
    assert not miss(case, result)
    if not case.plant:
        assert result.clauses["cache.steps"] == "passed"
        assert ("decoding.whole-pass" in result.clauses) == ("def generate" in case.source)
        assert result.not_covered == []


def rewritten(program, folder, *edits, more=""):
    """The path of a correct program, after edits that are given as old and new texts in turn."""
    pairs = list(zip(edits[::2], edits[1::2], strict=True))
    source = CASES[f"decoders/{program}:correct"].source + more
    return planted(program, source, {"rewrite": {"edits": pairs}}).write(folder)


def reasons(result):
    return " ".join(component.reason for component in result.components if not component.checked)


WITHOUT_LOOP = ("def generate(", "def unused(", "in range(max_new_tokens):", "in ():")
NO_MASK_WITH_A_CACHE = ("causal = q.size(2) > 1", "causal = cache is None")
LOOP = """

def generate(model, prompt, {}):
    cache, words = KVCache(len(model.layers)), list(prompt)
    for step in range(len(prompt) + 3):
        logits = model(torch.tensor([[words[step]]]), cache)
        if step + 1 == len(words):
            words.append(logits[0, -1].argmax().item())
    return words
"""


def test_a_cache_for_one_token_at_a_time_passes_if_its_loop_feeds_it_so(tmp_path):
    result = check(rewritten("passed", tmp_path, *NO_MASK_WITH_A_CACHE, more=LOOP.format("")))
    assert result.verdict == "pass"
    assert result.clauses["cache.steps"] == result.clauses["decoding.whole-pass"] == "passed"


def test_it_is_not_accused_if_that_loop_cannot_be_called(tmp_path):
    result = check(rewritten("passed", tmp_path, *NO_MASK_WITH_A_CACHE, more=LOOP.format("grammar")))
    assert (result.verdict, reported(result, "fault")) == ("incomplete", [])


def test_a_model_that_may_leave_the_joining_to_its_caller_is_not_accused(tmp_path):
    only_new = ("present = (k, v)", "present = (k[:, :, -x.size(1) :], v[:, :, -x.size(1) :])")
    any_length = ("attention_mask[:, None, None] ==", "attention_mask[:, None, None, -total:] ==")
    result = check(rewritten("returned", tmp_path, *WITHOUT_LOOP, *only_new, *any_length))
    assert (result.verdict, reported(result, "fault")) == ("incomplete", [])
    assert "With `past_key_values`, a prompt and then single steps are off by" in reasons(result)


def test_a_counter_that_the_caller_advances_is_not_taken_for_a_wrong_offset(tmp_path):
    result = check(
        rewritten(
            "passed",
            tmp_path,
            "return 0 if self.keys[0] is None else self.keys[0].size(2)",
            "return getattr(self, 'count', 0)\n\n    def advance(self, by):\n        self.count = self.length() + by",
        )
    )
    assert (result.verdict, reported(result, "fault")) == ("incomplete", [])


def test_a_cache_that_every_call_fills_is_emptied_before_each(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(CASES["decoders/held:correct"].source.replace("use_cache=False", "use_cache=True"), "utf-8")
    result = check(path)
    assert result.verdict == "pass"
    assert result.clauses["model.stateless"] == result.clauses["cache.reset"] == "passed"


def test_keys_that_are_only_put_on_record_are_not_taken_for_a_broken_cache(tmp_path):
    only_records = ("k, v = cache.update(self.index, k, v)", "cache.keys[self.index] = k")
    assert reported(check(rewritten("passed", tmp_path, *only_records)), "fault") == []


def test_buffers_whose_every_step_raises_are_no_pass(tmp_path):
    too_wide = ("length > 1", "length > 0", "(length, start_pos + length)", "(length, 2 * start_pos + length)")
    result = check(rewritten("buffers", tmp_path, *too_wide))
    assert result.verdict == "incomplete"
    assert "With `start_pos`, a step after a prompt raised RuntimeError" in reasons(result)


def test_a_cache_is_found_under_any_name(tmp_path):
    path = tmp_path / "model.py"
    source = CASES["decoders/returned:correct"].source.partition("    @torch.inference_mode()")[0]
    path.write_text(source.replace("past_key_values", "notes"), "utf-8")
    assert check(path).clauses["cache.steps"] == "passed"


def test_positions_that_count_padding_are_a_hazard_where_no_loop_takes_padding(tmp_path):
    counted = ("(attention_mask.long().cumsum(-1) - 1).clamp(min=0)[", "torch.arange(attention_mask.size(1))[None][")
    result = check(rewritten("returned", tmp_path, *WITHOUT_LOOP, *counted))
    assert result.verdict == "pass" and "right-padding-only" in reported(result, "hazard")


def test_a_loop_that_takes_a_text_is_run(tmp_path):
    takes_text = ("def generate(self, tokens, steps):", "def generate(self, text: str, tokenizer, steps):")
    encodes = ("self.reset_cache()", "self.reset_cache()\n        tokens = torch.tensor([tokenizer.encode(text)])")
    result = check(rewritten("held", tmp_path, *takes_text, *encodes, "logits[:, -1]", "logits[:, 0]"))
    assert reported(result, "fault") == ["reads-wrong-position"]


def test_a_loop_that_cannot_take_the_result_apart_is_a_crash(tmp_path):
    result = check(rewritten("returned", tmp_path, "logits, past = self(", "logits, _, past = self("))
    (fault,) = (finding for finding in result.findings if finding.level == "fault")
    assert (fault.cause, fault.source) == ("crash", "logits, _, past = self(fed, attention_mask, past)")


def test_the_adapter_that_bind_prints_finds_the_same_fault(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with inventory_of(str(CASES["decoders/held:tokens-fed-twice"].write(tmp_path))) as inventory:
        (tmp_path / "adapter.py").write_text(fully_bound(inventory.binder).adapter(), "utf-8")
    assert reported(check(tmp_path / "adapter.py"), "fault") == ["tokens-fed-twice"]
