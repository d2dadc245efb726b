"""A mistake that shows far from where it was made gives one finding, on the line to mend."""

from test_kinds_of_code import cause_of, each, rewritten, unchecked


@each("line")
def test_the_one_finding_is_on_the_line_to_mend(rewrite, tmp_path):
    result = rewritten(rewrite, tmp_path)
    faults = [finding for finding in result.findings if finding.level == "fault"]
    assert [(f.cause, rewrite["at"] in f.source) for f in faults] == [(cause_of(rewrite), True)], faults
    assert rewrite.get("says", "") in faults[0].message
    assert unchecked(result) == {}


BARE_ATTENTION = """

class Predictor(nn.Module):
    def __init__(self, vocab_size, d_model, n_heads, max_len):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(vocab_size, d_model), Positions(d_model, max_len)
        self.attention, self.logits = Attention(d_model, n_heads), nn.Linear(d_model, vocab_size)

    def forward(self, tokens):
        x = self.positions(self.embedding(tokens))
        x = self.attention(x, x, torch.ones(x.size(1), x.size(1)).tril())
        return self.logits(x)
"""


def test_a_bare_attention_lacks_its_residual_where_it_is_called(tmp_path):
    result = rewritten({"program": "translator", "append": BARE_ATTENTION, "only": "Predictor"}, tmp_path)
    (finding,) = (f for f in result.findings if f.cause == "residual-missing")
    assert "x = self.attention(" in finding.source
    assert finding.message.startswith("Predictor ")
