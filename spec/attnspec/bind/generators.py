"""The ways in which the code's own decoding loop may be called."""

import inspect
import re
from collections.abc import Iterator

from attnspec.bind import names
from attnspec.bind.calls import Plan
from attnspec.bind.slots import REQUIRED, annotation, is_named

NEW_TOKENS, LONGEST = 4, 8  # the second is for a limit that may count the prompt too
_PROMPTS = ("tokens", "tokens[0].tolist()", "tokens[0]", "tokens.tolist()")
_TOKENIZER = "attnspec.Numerals()"
_MODEL = r"model|^(net|lm|llm|m|gpt|llama|decoder|transformer)$"
_COUNT = r"new|gen|steps?$|^(n|num|count|n_tokens|num_tokens)$"
_LIMIT = r"len|max|context|block|size"
# By a pattern for its name, what a required parameter gets.
_SAMPLING = {
    r"temp|top_?p|penalty": "1.0",
    r"top_?k|^k$": "5",
    r"device": "'cpu'",
    r"pad": "0",
    r"eos|stop|end": "2",
    r"bos|sos|start_(id|token)": "1",
    r"batch|samples|sequences": "1",
    r"^(do_)?sample$|greedy": "False",
}


def takes_the_model(parameter: inspect.Parameter) -> bool:
    return bool(re.search(_MODEL, names.words(parameter.name)))


def loop_calls(callee: str, parameters: list[inspect.Parameter], plan: Plan, module: object) -> Iterator[str]:
    """With each form of the prompt. Nothing if it has a required parameter that is not understood."""
    named = [each for each in parameters if is_named(each) and each.kind is not each.POSITIONAL_ONLY]
    prompt = next((each for each in named if not takes_the_model(each) and _may_be_the_prompt(each)), None)
    values = {each.name: "{}" if each is prompt else _value(each, plan) for each in named}
    if not prompt or any(values[each.name] is None for each in named if each.default is REQUIRED):
        return
    arguments = ", ".join(f"{name}={value}" for name, value in values.items() if value)
    own = [name for name in getattr(module, "__dict__", ()) if names.is_a_tokenizer(name)]
    is_annotated_text = annotation(prompt) == "str"
    for form in () if is_annotated_text else _PROMPTS:
        yield f"{callee}({arguments.replace('{}', form)})"
    if own or _TOKENIZER in arguments:
        swaps = "".join(f"setattr(module, {name!r}, {_TOKENIZER}) or " for name in own)
        yield f"{swaps}{callee}({arguments.replace('{}', f'{_TOKENIZER}.decode(tokens[0])')})"


def _may_be_the_prompt(parameter: inspect.Parameter) -> bool:
    name = names.words(parameter.name)
    is_a_number = re.search(rf"{_COUNT}|{_LIMIT}|device|tokeni[sz]er|^(enc|tok|encoding)$", name)
    return not is_a_number and (parameter.default is REQUIRED or parameter.default is None)


def _value(parameter: inspect.Parameter, plan: Plan) -> str | None:
    """None leaves it out."""
    name, default = names.words(parameter.name), parameter.default
    if takes_the_model(parameter):
        return "module" if default is REQUIRED else None
    if names.is_a_tokenizer(name) or name in ("enc", "tok", "encoding"):
        return _TOKENIZER if default is REQUIRED else None
    if isinstance(default, bool) or names.meaning_in_call(name) == "flag":
        return "True" if names.is_about_a_cache(name) else None
    if names.says_mask(name):  # in the form in which the model takes a mask of this name
        same = (str(value) for argument, value in plan.values.items() if argument.name == parameter.name)
        return next((value for value in same if re.search(r"\bkeep\b", value) and "causal" not in value), None)
    if greedy := next((value for pattern, value in _SAMPLING.items() if re.search(pattern, name)), None):
        return greedy if default is REQUIRED else None
    if re.search(_COUNT, name) and (default is REQUIRED or default is None or type(default) is int):
        return str(NEW_TOKENS)
    if re.search(_LIMIT, name) and (default is REQUIRED or type(default) is int):
        return str(LONGEST)
    return None
