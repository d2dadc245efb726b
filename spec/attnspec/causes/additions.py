"""Steps that published designs add to an attention. Nobody writes one by accident, so each is a variant."""

from collections.abc import Iterator

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.general import FAULTS_THAT_MIX_POSITIONS, unexplained
from attnspec.parts.attention import AdditionKind, Attention


def addition_signs(attention: Attention, kind: AdditionKind, says: str) -> Iterator[Sign]:
    return (Sign(addition.place, says) for addition in attention.additions if addition.kind == kind)


attention_top_k = Cause(
    "attention-top-k",
    "variant",
    summary="Each query keeps only its highest scores. The rest of the attention is checked without that step.",
    help="to match the paper, pass every score to the softmax.",
    wrong="scores = scores.masked_fill(scores < scores.topk(k).values[..., -1:], -math.inf)",
    right="weights = scores.softmax(dim=-1)",
)


@attention_top_k.recogniser("attention.weights", before=("scale-after-softmax",), alongside=True)
def _keeps_the_best_keys(attention: Attention) -> Iterator[Sign]:
    return addition_signs(attention, "top-k", "keeps only each query's highest scores.")


talking_heads = Cause(
    "talking-heads",
    "variant",
    summary="A learned matrix mixes the heads' scores or weights. The rest of the attention is checked without it.",
    help="to match the paper, let each head keep its own scores and weights.",
    wrong='scores = torch.einsum("bhij,hg->bgij", scores, self.mix)',
    right="weights = scores.softmax(dim=-1)",
)


@talking_heads.recogniser("attention.weights", before=("scale-after-softmax",), alongside=True)
def _mixes_its_heads(attention: Attention) -> Iterator[Sign]:
    return addition_signs(attention, "talking heads", "mixes its heads' scores or weights with a learned matrix.")


pe_on_queries_and_keys = Cause(
    "pe-on-queries-and-keys",
    "variant",
    summary="Positions are added to what Q and K read, and not to what V reads, as in DETR and Shortformer.",
    help="to match the paper, add the positions once, to the embeddings.",
    wrong="out = self.attention(x + positions, x + positions, x)",
    right="out = self.attention(x, x, x)",
)


@pe_on_queries_and_keys.recogniser("heads.inputs", before=("qkv-mixed-up",), alongside=True)
def _adds_positions_to_its_keys(attention: Attention) -> Iterator[Sign]:
    return addition_signs(attention, "positions", "adds positions to the input of its keys, and not of its values.")


projections_stacked = Cause(
    "projections-stacked",
    "variant",
    summary="Q, K and V each pass a map of their own, and further steps, before the attention projects them. "
    "Those steps are checked only to keep positions apart.",
    help="to match the paper, hand the attention the sequence itself: it has projections of its own.",
    wrong="out, _ = self.attention(self.w_q(x).relu(), self.w_k(x).relu(), self.w_v(x).relu())",
    right="out, _ = self.attention(x, x, x)",
)


@projections_stacked.recogniser("heads.inputs", before=("qkv-mixed-up",), alongside=True)
def _is_handed_projections(attention: Attention) -> Iterator[Sign]:
    return addition_signs(
        attention, "own maps", "takes Q, K and V through maps of their own before they are projected."
    )


attention_sink = Cause(
    "attention-sink",
    "variant",
    summary="Each row has one more score, which belongs to no key and takes a share of the weight, as in gpt-oss. "
    "The rest of the attention is checked without it.",
    help="to match the paper, take the softmax over the keys alone.",
    wrong="weights = torch.cat([scores, sink], dim=-1).softmax(dim=-1)[..., :-1]",
    right="weights = scores.softmax(dim=-1)",
)


@attention_sink.recogniser("attention.weights", before=("scale-after-softmax",), alongside=True)
def _has_a_sink(attention: Attention) -> Iterator[Sign]:
    return addition_signs(attention, "sink", "gives a share of each query's weight to a sink.")


latent_attention = Cause(
    "latent-attention",
    "variant",
    summary="Q, K or V is projected from a narrow, normalised latent, as in DeepSeek's MLA. The two maps are checked "
    "as one, without the norm.",
    help="to match the paper, project Q, K and V straight from the input.",
    wrong="k = self.w_k(self.norm(self.down(x)))",
    right="k = self.w_k(x)",
)


@latent_attention.recogniser("heads.projections", before=("projection-missing",), alongside=True)
def _projects_from_a_latent(attention: Attention) -> Iterator[Sign]:
    return addition_signs(attention, "latent", "projects from a normalised latent.")


heads_gated = Cause(
    "heads-gated",
    "variant",
    summary="A gate multiplies the heads before W^O. The rest of the attention is checked without it.",
    help="to match the paper, pass the heads to W^O as they are.",
    wrong="out = self.w_o(heads * self.gate(x).sigmoid())",
    right="out = self.w_o(heads)",
)


@heads_gated.recogniser("heads.plain-output", alongside=True)
def _gates_its_heads(attention: Attention) -> Iterator[Sign]:
    return addition_signs(attention, "gate", "multiplies its heads by a gate before W^O.")


heads_normalised = Cause(
    "heads-normalised",
    "variant",
    summary="The heads are normalised before W^O. The rest of the attention is checked without that.",
    help="to match the paper, pass the heads to W^O as they are.",
    wrong="out = self.w_o(self.norm(heads))",
    right="out = self.w_o(heads)",
)


@heads_normalised.recogniser("heads.plain-output", alongside=True)
def _normalises_its_heads(attention: Attention) -> Iterator[Sign]:
    return addition_signs(attention, "output norm", "normalises its heads before W^O.")


@unexplained.recogniser("heads.position-wise")
def _gates_by_other_positions(attention: Attention) -> Iterator[Sign]:
    says = "first differs at the gate: a position's heads are gated by other positions."
    return (
        Sign(gate.place, says, unless=FAULTS_THAT_MIX_POSITIONS) for gate in attention.additions if gate.mixes_positions
    )
