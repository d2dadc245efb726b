"""Sort definitions by their names and syntax, before they run: which are worth a search, and which must be checked."""

import ast
import re
from types import FunctionType

from torch import nn

from attnspec.account.mentions import called, named, nodes_of, torch_layers
from attnspec.account.unwritten import is_a_stub
from attnspec.bind import names
from attnspec.bind.catalogue import Definition
from attnspec.bind.slots import parameters
from attnspec.bind.traits import SIDE_EFFECTS, holds_attention, is_named_a_part, misspelt_forward

# Patterns for the names of classes and functions.
_ATTENTION = r"(?i)att(n|ention|end)"
_MASKS = r"(?i)mask|subsequent|causal|peak|look_?ahead"
_POSITIONS = r"pos\w*_(enc|emb|table)|posenc|sinusoid|(?<![a-z])rope|rotary|freqs_cis"
_ASSEMBLIES = r"(?i)encoder|decoder|transformer|block|layer$|stack|seq2seq|gpt|bert"
_TRAINING_GEAR = r"(Loss|Criterion|Scheduler|Optimizer|Dataset|Tokenizer)$"
_PLOTS_AND_METRICS = r"(?i)^_?(test|demo|example|plot|show|draw|vis|print|display)|loss|accura|mlm"


def _is_busy(trees: list[ast.FunctionDef]) -> bool:
    """Whether the code trains, plots or uses files, so that it must not be called."""
    return any(re.search(SIDE_EFFECTS, ast.unparse(statement)) for tree in trees for statement in tree.body)


def _has_layers(definitions: list[Definition], *kinds: str) -> bool:
    return any(layer.startswith(kinds) for layer in torch_layers(definitions))


def _has_entry_point(definition: Definition) -> bool:
    return any(function.__name__ in ("forward", "__call__", "call", "decode") for function in definition.functions)


def is_named_for_a_transformer(definition: Definition) -> bool:
    return bool(re.search(rf"{_ASSEMBLIES}|att(n|ention)|head\b|^mha", definition.name)) or is_named_a_part(definition)


# Modules that need no run


def is_a_loss(module: Definition) -> bool:
    """It scores an output, and has no attention or weights of a model's."""
    calls_a_loss = any(re.search(r"cross_entropy|nll_loss|kl_div|.Loss$", name) for name in called(nodes_of(module)))
    if holds_attention(module) or not (calls_a_loss or re.search("(?i)loss|criterion|smooth", module.name)):
        return False
    has_weights = _has_layers(module.reach, "Linear", "Conv", "Embedding", "LSTM", "GRU")
    return bool(re.search(_TRAINING_GEAR, module.name)) or not has_weights


def is_never_called(module: Definition) -> bool:
    """A module only in name: a base class for others, a trainer around one model, or a helper for training."""
    if _is_an_interface(module) or _is_a_trainer(module) or _only_keeps_records(module):
        return True
    return not _has_entry_point(module) and (bool(module.value.__subclasses__()) or _only_holds_methods(module))


def _is_an_interface(module: Definition) -> bool:
    """A base class whose methods are left for its subclasses to write."""

    def is_empty(function: ast.FunctionDef) -> bool:
        body = function.body[1:] if ast.get_docstring(function) else function.body
        work = [s for s in body if not isinstance(s, ast.Expr) or "super" not in called(ast.walk(s))]
        return not work or (is_a_stub(function) and not isinstance(work[-1], ast.Return))

    return bool(module.value.__subclasses__()) and all(map(is_empty, module.trees))


def _is_a_trainer(module: Definition) -> bool:
    """It has a `training_step`, and holds nothing but one whole model, which is checked by itself."""

    def embeds(definition: Definition) -> bool:
        return any(name.endswith("Embedding") for name in called(nodes_of(definition)))

    if "training_step" not in vars(module.value) or _has_entry_point(module) or module.has_attention or embeds(module):
        return False
    held = [other for other in module.refers_to if holds_attention(other)]
    return len(held) == 1 and any(map(embeds, held[0].reach))


def _holds_layers(module: Definition) -> bool:
    return bool(torch_layers([module])) or any(other.is_module for other in module.refers_to)


def _only_holds_methods(module: Definition) -> bool:
    has_methods = any(function.__name__ != "__init__" for function in module.functions)
    return has_methods and not _holds_layers(module) and not misspelt_forward(module) and not looks_like_a_part(module)


def _only_keeps_records(module: Definition) -> bool:
    """It has no layers, and a call changes its attributes and returns nothing but them, as early stopping does."""
    entries = (tree for tree in module.trees if tree.name in ("forward", "__call__"))
    nodes = [node for tree in entries for node in ast.walk(tree)]
    stores = any(isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) for node in nodes)
    returned = (part for node in nodes if isinstance(node, ast.Return) for part in ast.walk(node))
    if not stores or any(isinstance(part, ast.Name) and part.id != "self" for part in returned):
        return False
    may_be_a_part = looks_like_a_part(module) or is_named_for_a_transformer(module) or module.has_sinusoids
    return not _holds_layers(module) and not may_be_a_part


# Parts of a Transformer


def looks_like_a_part(definition: Definition) -> bool:
    """If so, every call is tried on it, and an error that no guess can have caused is its crash."""
    if _has_layers(definition.reach, "LSTM", "GRU", "RNN"):
        return False
    if not definition.is_module:
        is_script = re.match("test|demo|example", definition.name) and not parameters(definition.value)
        return (definition.has_attention or _is_declared_an_attention(definition)) and not is_script
    if _is_an_interface(definition) or _is_a_trainer(definition):
        return False
    if holds_attention(definition):
        return True
    if re.search(_TRAINING_GEAR, definition.name):
        return False
    return is_named_a_part(definition) or _may_attend(definition) or _may_be_assembled(definition)


def _is_declared_an_attention(function: Definition) -> bool:
    """By its name and its query, key and value, whatever its body does."""
    if function.is_class or not re.search(_ATTENTION, function.name) or re.search(_PLOTS_AND_METRICS, function.name):
        return False
    return {"query", "key", "value"} <= {names.side(parameter.name) for parameter in parameters(function.value)}


def _may_attend(module: Definition) -> bool:
    """It is named as an attention, and has one of its steps or uses a name that could not be loaded."""
    nodes = nodes_of(module)
    has_a_step = any(re.search("(?i)softmax|matmul|bmm|einsum", name) for name in named(nodes))
    has_a_step |= any(isinstance(node, ast.MatMult) for node in nodes)
    return bool(re.search("(?i)att(n|ention)", module.name)) and (has_a_step or module.lacks_globals)


def _may_be_assembled(module: Definition) -> bool:
    """It is named as a layer or a model, and its attention may be passed in or imported out of sight."""
    if not re.search(_ASSEMBLIES, module.name):
        return False
    every = module.catalogue.definitions.values()
    users = [other for other in every if module in other.reach and not holds_attention(other)]
    if any(layer.endswith("2d") for layer in torch_layers([module, *users])):
        return False  # it is for images
    imports_late = any(isinstance(node, ast.ImportFrom) for other in module.reach for node in nodes_of(other))
    return module.lacks_globals or imports_late or any(other.has_attention for other in every)


def may_take_sequences(definition: Definition) -> bool:
    """If so, it is worth a search for its call."""
    if not definition.is_class:
        is_part = definition.has_attention or definition.has_sinusoids or _is_declared_an_attention(definition)
        return is_part and not _is_busy(definition.trees)
    if not definition.is_module:
        return _has_entry_point(definition) and definition.has_attention and not _is_busy(definition.trees)
    if "Conv2d" in named(nodes_of(definition)) and not holds_attention(definition):
        return False
    has_forward = _has_entry_point(definition) or definition.value.forward is not nn.Module.forward
    stored = (n.attr for n in nodes_of(definition) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return has_forward or definition.has_attention or {"encoder", "decoder"} <= set(stored)


def is_factory(definition: Definition) -> bool:
    """A function that makes one of the program's modules with attention, returns it, and does no other work."""
    if definition.is_class or not any(other.has_attention for other in definition.reach[1:]):
        return False
    nodes, classes = nodes_of(definition), {other.name for other in definition.refers_to if other.is_module}
    makings = (node for node in nodes if isinstance(node, ast.Assign) and classes & named(ast.walk(node.value)))
    models = {target.id for node in makings for target in node.targets if isinstance(target, ast.Name)}
    runs_one = any(isinstance(n, ast.Call) and isinstance(n.func, ast.Name) and n.func.id in models for n in nodes)
    return _returns_any(nodes, classes | models) and not runs_one and not _is_busy(definition.trees)


def _returns_any(nodes: list[ast.AST], wanted: set[str]) -> bool:
    """Whether a `return` of a single value mentions one of these names."""
    results = (n.value for n in nodes if isinstance(n, ast.Return) and n.value and not isinstance(n.value, ast.Tuple))
    return any(wanted & named(ast.walk(result)) for result in results)


# Functions for masks and positions


def is_named_for_a_part(function: Definition) -> bool:
    """For attention, masks or positions."""
    name = names.words(function.name)
    is_named = re.search(_ATTENTION, name) or re.search(_MASKS, name) or re.search(_POSITIONS, name)
    return bool(is_named) and not re.search(_PLOTS_AND_METRICS, name)


def may_build_a_mask(function: ast.FunctionDef) -> bool:
    """By its name, or by a triangle in it. A mask for attention is not drawn at random or chosen by scores."""
    nodes = list(ast.walk(function))
    if not re.search(_MASKS, function.name) and not called(nodes) & {"tril", "triu"}:
        return False
    chooses = any(re.search("rand|softmax|argmax", name) for name in {function.name, *named(nodes)})
    return not chooses and not _is_busy([function])


def is_position_function(definition: Definition) -> bool:
    is_named = re.search(_POSITIONS, names.words(definition.name))
    return not definition.is_class and bool(is_named) and not _is_busy(definition.trees)


def is_a_plain_helper(definition: Definition) -> bool:
    """A function or a module that has no attention, and is safe to call."""
    can_be_called = definition.is_module or not definition.is_class
    return can_be_called and not holds_attention(definition) and not _is_busy(definition.trees)


def must_be_checked(function: FunctionType) -> bool:
    """Of the functions that suggest masks or positions, those that make them from an argument and do not use them."""
    is_aside = re.search(rf"{_PLOTS_AND_METRICS}|masked|apply|token", function.__name__)
    return bool(parameters(function)) and not is_aside


def may_return_a_table(definition: Definition) -> bool:
    """Of positions. Rotations and a diffusion model's time steps use sinusoids too."""
    if holds_attention(definition) or re.search("(?i)rot|rope|freq|time|step", definition.name):
        return False
    may_be_learned = definition.is_module and "pos" in definition.name.lower()
    return may_be_learned or is_position_function(definition) or any(d.has_sinusoids for d in definition.reach)
