"""Causes in the embeddings and the logits."""

from attnspec.causes.cause import Cause

embedding_unscaled = Cause(
    "embedding-unscaled",
    "variant",
    summary="The embeddings are not multiplied by √d_model.",
    help="to match the paper, multiply the embeddings by √d_model.",
    wrong="x = self.embedding(tokens)",
    right="x = self.embedding(tokens) * math.sqrt(d_model)",
)
embedding_unscaled.deviation("embedding", "does not multiply by √d_model", embedding_scale=lambda d: 1)

embedding_scale_wrong = Cause(
    "embedding-scale-wrong",
    "fault",
    summary="The embeddings are scaled by neither √d_model nor 1.",
    help="multiply the embeddings once by √d_model, before the positions are added.",
    wrong="x = self.embedding(tokens) / math.sqrt(d_model)",
    right="x = self.embedding(tokens) * math.sqrt(d_model)",
)
embedding_scale_wrong.deviation("embedding", "multiplies by d_model, not by √d_model", embedding_scale=lambda d: d)
embedding_scale_wrong.deviation("embedding", "divides by √d_model", embedding_scale=lambda d: d**-0.5)
embedding_scale_wrong.family(
    "embedding",
    lambda c: (f"multiplies by {c:.3g}, not √d_model", {"embedding_scale": lambda d: c}),
    low=1e-3,
    high=1e3,
)

embedding_norm = Cause(
    "embedding-norm",
    "variant",
    summary="A norm follows the embeddings.",
    help="to match the paper, pass embeddings plus positions straight to the first layer.",
    wrong="x = self.norm(embedded + positions)",
    right="x = embedded + positions",
)

embedding_untied = Cause(
    "embedding-untied",
    "variant",
    summary="The embeddings and the map to logits do not share one matrix.",
    help="to match the paper, use the embedding matrix for the logits too.",
    wrong="self.to_logits = nn.Linear(d_model, vocabulary)",
    right="self.to_logits = nn.Linear(d_model, vocabulary, bias=False)\n"
    "self.to_logits.weight = self.embedding.weight\n",
)

logits_scaled = Cause(
    "logits-scaled",
    "variant",
    summary="The logits are multiplied by a constant, such as 1/√d_model.",
    help="to match the paper, leave the logits unscaled.",
    wrong="logits = self.to_logits(x) / math.sqrt(d_model)",
    right="logits = self.to_logits(x)",
)

output_is_probabilities = Cause(
    "output-is-probabilities",
    "hazard",
    summary="The model returns probabilities, which cross_entropy would put through a second softmax.",
    help="return logits, or log-probabilities.",
    wrong="return self.to_logits(x).softmax(dim=-1)",
    right="return self.to_logits(x)",
)
