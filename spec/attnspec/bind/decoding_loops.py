"""The ways in which the code's own decoding loop may be called."""

import inspect
import re
from collections.abc import Iterator

from attnspec.bind import names
from attnspec.bind.calls import Plan
from attnspec.bind.slots import REQUIRED, annotation, is_named

_NEW_TOKENS = 4
_LENGTH_LIMIT = 8  # for a limit that may count the prompt too
_PROMPTS = ("tokens", "tokens[0].tolist()", "tokens[0]", "tokens.tolist()")
_TOKENIZER = "attnspec.Numerals()"
_MODEL = r"model|^(net|lm|llm|m|gpt|llama|decoder|transformer)$"
_COUNT = r"new|gen|steps?$|^(n|num|count|n_tokens|num_tokens)$"
_LIMIT = r"len|max|context|block|size"
# The value for a required parameter whose name matches the pattern.
_SAMPLING = {
    r"temp|top_?p|penalty": "1.0",
    r"top_?k|^k$": "5",
    r"device": "'cpu'",
    r"pad": "0",
    r"eos|stop|end": "2",
    r"bos|sos|start_(id|token)": "1",
    r"batch|samples|sequences": "1",
    r"^(do_)?sample$|usual": "False",
}


def takes_the_model(parameter: inspect.Parameter) -> bool:
    return bool(re.search(_MODEL, names.words(parameter.name)))


def loop_calls(callee: str, parameters: list[inspect.Parameter], plan: Plan, module: object) -> Iterator[str]:
    """A call of the loop with each form of the prompt. There is none if a required parameter is not understood."""
    named = [each for each in parameters if is_named(each) and each.kind is not each.POSITIONAL_ONLY]
    prompt = next((each for each in named if not takes_the_model(each) and _may_be_the_prompt(each)), None)
    values = {each.name: "{}" if each is prompt else _value(each, plan) for each in named}
    if not prompt or any(values[each.name] is None for each in named if each.default is REQUIRED):
        return
    arguments = ", ".join(f"{name}={value}" for name, value in values.items() if value)
    if annotation(prompt) != "str":
        yield from (f"{callee}({arguments.replace('{}', form)})" for form in _PROMPTS)
    yield from _with_text_prompt(callee, arguments, module)


def _with_text_prompt(callee: str, arguments: str, module: object) -> Iterator[str]:
    """The call with a text for its prompt, if the loop takes a tokenizer or the module keeps one."""
    own = [name for name in getattr(module, "__dict__", ()) if names.is_a_tokenizer(name)]
    if own or _TOKENIZER in arguments:
        swaps = "".join(f"setattr(module, {name!r}, {_TOKENIZER}) or " for name in own)
        yield f"{swaps}{callee}({arguments.replace('{}', f'{_TOKENIZER}.decode(tokens[0])')})"


def _may_be_the_prompt(parameter: inspect.Parameter) -> bool:
    name = names.words(parameter.name)
    is_a_number = re.search(rf"{_COUNT}|{_LIMIT}|device|tokeni[sz]er|^(enc|tok|encoding)$", name)
    return not is_a_number and (parameter.default is REQUIRED or parameter.default is None)


def _value(parameter: inspect.Parameter, plan: Plan) -> str | None:
    """The expression to pass for this parameter, or None to leave it out."""
    name, default = names.words(parameter.name), parameter.default
    if takes_the_model(parameter):
        return "module" if default is REQUIRED else None
    if names.is_a_tokenizer(name) or name in ("enc", "tok", "encoding"):
        return _TOKENIZER if default is REQUIRED else None
    if isinstance(default, bool) or names.meaning_in_call(name) == "flag":
        return "True" if names.is_about_a_cache(name) else None
    return _padding_mask(parameter.name, plan) if names.says_mask(name) else _number(name, default)


def _padding_mask(name: str, plan: Plan) -> str | None:
    """The mask in the form in which the model itself takes one of this name."""
    same = (str(value) for argument, value in plan.values.items() if argument.name == name)
    return next((value for value in same if re.search(r"\bkeep\b", value) and "causal" not in value), None)


def _number(name: str, default: object) -> str | None:
    """The value for a parameter of the sampling, for a count of new tokens, or for a limit on the length."""
    if usual := next((value for pattern, value in _SAMPLING.items() if re.search(pattern, name)), None):
        return usual if default is REQUIRED else None
    if re.search(_COUNT, name) and (default is REQUIRED or default is None or type(default) is int):
        return str(_NEW_TOKENS)
    if re.search(_LIMIT, name) and (default is REQUIRED or type(default) is int):
        return str(_LENGTH_LIMIT)
    return None
