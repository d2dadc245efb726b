"""Which definitions are worth running, and which of those that ran are a Transformer's parts."""

import ast
import re
from types import FunctionType

from torch import nn

from attnspec.bind import names
from attnspec.bind.catalogue import Definition
from attnspec.bind.slots import parameters
from attnspec.bind.traits import BUSY, holds_attention, is_named_a_part, misspelt_forward
from attnspec.bind.trials import Guess
from attnspec.observe.specimen import Pass
from attnspec.observe.wiring import Wiring
from attnspec.trace.graph import is_dense, on_source_side

_AROUND = r"(Loss|Criterion|Scheduler|Optimizer|Dataset|Tokenizer)$"
_SCORING = r"cross_entropy|nll_loss|kl_div|[a-zA-Z]Loss\("
_NO_PART = r"(?i)^_?(test|demo|example|plot|show|draw|vis|print|display)|loss|accura|masked|apply|token|mlm"
_WHOLES = r"(?i)encoder|decoder|transformer|block|layer$|stack|seq2seq|gpt|bert"


def _is_recurrent(definition: Definition) -> bool:
    return any(re.search(r"nn\.(LSTM|GRU|RNN)", other.source) for other in definition.reach)


def _is_a_trainer(definition: Definition) -> bool:
    """Whether it only holds one whole model, which is checked by itself, and trains it."""
    held = [other for other in definition.refers_to if holds_attention(other)]
    whole = len(held) == 1 and any("Embedding(" in other.source for other in held[0].reach)
    trains = "training_step" in vars(definition.value) and not _has_entry_point(definition)
    return trains and whole and not definition.has_attention and "Embedding(" not in definition.source


def _is_an_interface(definition: Definition) -> bool:
    return bool(re.fullmatch(r"((super|raise NotImpl|pass|\.\.\.).*\n?)*", definition.source))


def looks_like_a_part(definition: Definition) -> bool:
    """If so, every call is tried on it, and an error that no guess can have caused is its crash."""
    if _is_recurrent(definition) or not definition.is_module:
        is_script = re.match("test|demo|example", definition.name) and not parameters(definition.value)
        return definition.has_attention and not _is_recurrent(definition) and not is_script
    if (definition.value.__subclasses__() and _is_an_interface(definition)) or _is_a_trainer(definition):
        return False
    if re.search(_AROUND, definition.name) and not holds_attention(definition):
        return False
    attends = re.search("(?i)att(n|ention)", definition.name) and (
        definition.lacks_globals or re.search("(?i)softmax|matmul|bmm|einsum| @ ", definition.source)
    )
    if holds_attention(definition) or attends or is_named_a_part(definition):
        return True
    # One that is assembled from built parts names none of them itself; nor one with missing or late imports.
    unseen = definition.lacks_globals or any(re.search(r"(?m)^\s+from \S+ import ", d.source) for d in definition.reach)
    nearby = unseen or any(d.has_attention for d in definition.catalogue.definitions.values())
    users = (d for d in definition.catalogue.definitions.values() if definition in d.reach and not holds_attention(d))
    for_images = any(re.search(r"nn\.\w+2d", d.source) for d in (definition, *users))
    return nearby and bool(re.search(_WHOLES, definition.name)) and not for_images


def _has_entry_point(definition: Definition) -> bool:
    return any(function.__name__ in ("forward", "__call__", "call", "decode") for function in definition.functions)


def is_named_for_a_transformer(definition: Definition) -> bool:
    return bool(re.search(rf"{_WHOLES}|att(n|ention)|head\b|^mha", definition.name)) or is_named_a_part(definition)


def is_a_loss(definition: Definition) -> bool:
    """A module that scores an output, and has no attention or weights of a model's."""
    scores = re.search("(?i)loss|criterion|smooth", definition.name) or re.search(_SCORING, definition.source)
    named = re.search(_AROUND, definition.name)
    has_layers = any(re.search(r"nn\.(Linear|Conv|Embedding|LSTM|GRU)", other.source) for other in definition.reach)
    return definition.is_module and bool(scores and (named or not has_layers)) and not holds_attention(definition)


def is_never_called(definition: Definition) -> bool:
    """A module only in name: a base class for others, a trainer around one model, or a helper with no layers."""
    if definition.value.__subclasses__() and (_is_an_interface(definition) or not _has_entry_point(definition)):
        return True
    has_methods = any(function.__name__ != "__init__" for function in definition.functions)
    is_helper = (
        has_methods
        and not re.search(r"nn\.[A-Z]", definition.source)
        and not any(d.is_module for d in definition.refers_to)
    )
    may_be_misspelt = misspelt_forward(definition) or looks_like_a_part(definition)
    return _is_a_trainer(definition) or (is_helper and not _has_entry_point(definition) and not may_be_misspelt)


def is_candidate(definition: Definition) -> bool:
    """Whether it may take sequences, and so is worth a search for its call."""
    source = definition.source
    if not definition.is_class:
        return (definition.has_attention or definition.has_sinusoids) and not re.search(BUSY, source)
    runs = _has_entry_point(definition)
    if not definition.is_module:
        return runs and definition.has_attention and not re.search(BUSY, source)
    runs |= definition.value.forward is not nn.Module.forward or definition.has_attention
    runs |= all(f"self.{half} =" in source for half in ("encoder", "decoder"))
    return runs and ("Conv2d" not in source or holds_attention(definition))


def is_factory(definition: Definition) -> bool:
    """A function that makes one of the program's modules with attention, returns it, and does no other work."""
    if definition.is_class or not definition.trees or re.search(BUSY, definition.source):
        return False
    made = {other.name for other in definition.refers_to if other.is_module}
    nodes = list(ast.walk(definition.trees[0]))

    def mentions(node: ast.AST, wanted: set[str]) -> bool:
        return any(getattr(part, "id", getattr(part, "attr", None)) in wanted for part in ast.walk(node))

    targets = (target for n in nodes if isinstance(n, ast.Assign) and mentions(n.value, made) for target in n.targets)
    held = {target.id for target in targets if isinstance(target, ast.Name)}
    runs_it = any(isinstance(node, ast.Call) and getattr(node.func, "id", None) in held for node in nodes)
    results = (n.value for n in nodes if isinstance(n, ast.Return) and n.value and not isinstance(n.value, ast.Tuple))
    returns_it = any(mentions(result, made | held) for result in results)
    return returns_it and not runs_it and any(other.has_attention for other in definition.reach[1:])


def is_mask_builder(name: str, source: str) -> bool:
    """Whether a function may make a mask for attention, by its name or by a triangle in it."""
    suggests = re.search(r"(?i)mask|subsequent|causal|peak|look_?ahead", name) or re.search(r"\btri[lu]\(", source)
    return bool(suggests) and not re.search(rf"{BUSY}|rand|softmax|argmax", source)


def must_be_accounted_for(function: FunctionType) -> bool:
    """For a function that suggests masks or positions: it takes something, and is no plot, metric or demonstration."""
    return bool(parameters(function)) and not re.search(_NO_PART, function.__name__)


def is_position_function(definition: Definition) -> bool:
    named = re.search(r"pos\w*_(enc|emb|table)|posenc|sinusoid|rope|rotary|freqs_cis", names.words(definition.name))
    return not definition.is_class and bool(named) and not re.search(BUSY, definition.source)


def is_table(definition: Definition) -> bool:
    """Whether it may return a table of positions. Rotations and a diffusion model's time steps use sinusoids too."""
    learned = definition.is_module and re.search("(?i)pos", definition.name)
    positions = learned or is_position_function(definition) or any(other.has_sinusoids for other in definition.reach)
    return (
        bool(positions)
        and not holds_attention(definition)
        and not re.search("(?i)rot|rope|freq|time|step", definition.name)
    )


def is_siamese(wiring: Wiring) -> bool:
    """Whether one stack is run on each of two sequences, and no attention joins them."""
    steps = [step for stack in wiring.stacks for layer in stack for step in layer]
    first, second = (
        {s.block.identity for s in steps if on_source_side(s.block.start) is side} for side in (True, False)
    )
    return bool(first) and first == second and not any(step.memory for step in steps)


def is_wrapper(run: Pass) -> bool:
    """Whether one module inside it runs all of its attentions."""
    around = [{call.module for call in site.call.chain()} for site in run.sites]
    return bool(set.intersection(*around) - {run.module, None})


def is_small_part(wiring: Wiring, definition: Definition, guess: Guess) -> bool:
    """With no attention to go by, it must be one feed-forward, one norm or the embeddings, and nothing more."""
    if len(wiring.networks) > 1 or any(is_dense(node) and node not in wiring.taken for node in wiring.graph.live):
        return False
    if wiring.networks:  # any perceptron has this form if its input and its output are given the same width
        named = re.search(r"(?i)feed|ffn?\b|^ff|position", definition.name)
        one_width = guess.build.count("s.d_model") == 1 and ("s.d_ff" in guess.build or definition.name == "MLP")
        return bool(named) or one_width
    if wiring.run.tape.lookups or not wiring.norms:
        return bool(re.search("(?i)emb|pos|enc|input", definition.name)) or definition.has_sinusoids
    return len(wiring.norms) == 1 and (wiring.norms[0].key.op != "batch_norm" or "layer" in definition.name.lower())
