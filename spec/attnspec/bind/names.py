"""What a name suggests. This only orders the guesses."""

import re
from collections.abc import Mapping
from functools import cache

_COUNT = r"(n|nb|no|num|number|total)_?(of_)?"
_WIDTH = r"(dims?|dimension|size|width|depth|channels|features|units|len)"
# The first match decides. A tuple lists alternatives.
_SETTINGS: dict[str, str | tuple[str, ...]] = {
    "path": r"path|file|_dir$|ckpt|checkpoint$",
    "initialiser": r"^init_(weights?|fn|func\w*|method)$|^weights?_init$",
    "table": r"^(pretrained_?)?(emb\w*_)?(weights?|matrix|vectors)$|glove|word2vec",
    "rate": r"^(lr|learning_rate|weight_decay)$",
    "betas": r"^betas$",
    "loss": r"criterion|^loss(_f\w*)?$",
    "smoothing": r"smooth",
    "activation": r"activ|(^|_)act(_|$)",
    "marker": r"^(sos|bos|eos|unk|cls|sep|start|end)_(token_)?(id|idx|index)$",
    "dtype": r"dtype",
    "batch": r"batch_?size|^(bs|bsz)$",
    "dropout": r"drop|^(p|dp|rate|prob)$",
    "epsilon": r"eps",
    "device": r"device",
    "padding": r"pad(?!.*(size|len))",
    "scale": r"scal|temp",
    "base": r"base|theta",
    "ratio": rf"ratio|mult|factor|expan(d|sion)(?!_{_WIDTH})",
    "max_len": (
        r"max.*(len|seq|pos|token|step|sent|word|time)",
        r"^pe_|block_size|context|ctx|position|len(gth)?s?$|seq|steps|pad",
    ),
    "vocab": (
        r"voc(?!.*emb.*dim)|^(v|chars|[is]to[is]|word2\w+)$|(_to_|2)(i|id|idx|index|ix)$|tokeni[sz]er$|(dict|token|word)s?_(size|num|count)",
        rf"^{_COUNT}(src_|tgt_|trg_|input_|output_|source_|target_)?(tokens?|words?|embeddings|chars|symbols)$",
    ),
    "kv_heads": r"(kv|key_value).*(head|group)|groups?$",
    "d_v": rf"^(d|dim|depth|size)_?(v|values?)$|^n_v$|^(v|values?)_?(head_)?{_WIDTH}$",
    "d_k": (
        rf"^(d|dim|depth|size)_?(k|q|qk|kq|kv|qkv|keys?|query|h)$|^n_k$|^(k|q|qk|kq|qkv|keys?|query)_?{_WIDTH}$",
        rf"head_?{_WIDTH}|^(d|dim|size|depth)_?(per_)?head|per_head",
    ),
    "h": r"head|^(h|nh|n_h)$",
    "d_ff": (
        r"ff(?!.*(in|out)puts?$)|feed_?forward|inner|intermediate|filter",
        r"^(d_)?(mlp|pf|fc|dense|forward|expan\w+?|mid\w*?)(_|$)|_(mlp|fc)$",
    ),
    "N": (
        rf"^{_COUNT}.*(layer|block|enc|dec|stack)|(layers?|blocks?|stacks?)_?(num|count|n)$",
        r"(layers|blocks)$|^(n|nx|n_x|depth|l)$",
    ),
    "hidden": r"hid",
    "d_model": rf"model|emb|norm\w*_shape|ff.*puts?$|^(d|c|e|n_state)$|^d_|{_WIDTH}",
    "classes": r"class|label|outputs?$",
}
_ARGUMENTS: dict[str, str | tuple[str, ...]] = {
    "flag": r"^(is|use|return|need|with|get|apply)_|^output_(attentions|hidden_states)|train|causal$|^masked$|verbose",
    "padding": r"pad\w*_(id|idx|index|token)",
    "mask": (
        r"mask|pad(?!ded)|valid|^(?!max).*((?<!seq_)len|lens|lengths?)$",
        "keep|allow|visible|blocked|hide|ignore|forbid",
    ),
    "weight": r"^w_?[qkvo]$|^[qkvo]_(proj_)?(weight|w)$|^w_?(query|key|value|out)$",
    "positions": r"(^|_)pos(ition)?s?(_ids?)?$(?<!start_pos)",
    "segments": r"seg|type",
    "zero": r"start|offset|(layer|step)_?(idx|id|index)?$",
    "none": r"cache|past|^prev|^state|label|freqs|^(cos|sin)$|rope|rotary",
}
OTHER_MASKS = r"head|layer|token|loss|label|channel|drop|mlm|quer|^q_"
_SIDES = {
    "value": r"^(v|val|values?)(_|$)|_(v|values?)$",
    "key": r"^(k|keys?)(_|$)|_(k|keys?)$",
    "query": r"^(q|query|queries)(_|$)|_(q|query|queries)$",
    "source": r"src|source|mem|context|ctx|cross|kv|(^|_)e(nc\w*)?(_|$)(?!.*dec)|dec\w*_enc",
    "target": r"tgt|trg|tar|dec|self|causal|look|future|subsequent|peak|^y$",
}


@cache
def words(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower().strip("_").replace("msk", "mask")


def _first(table: Mapping[str, str | tuple[str, ...]], name: str) -> str | None:
    patterns = ((meaning, each if isinstance(each, str) else "|".join(each)) for meaning, each in table.items())
    return next((meaning for meaning, pattern in patterns if re.search(pattern, words(name))), None)


@cache
def setting(name: str) -> str | None:
    """The role of a constructor's parameter, a config's field or a global."""
    return _first(_SETTINGS, name)


def argument(name: str) -> str | None:
    """The role of a parameter of `forward` that is no sequence."""
    return _first(_ARGUMENTS, name)


def side(name: str) -> str | None:
    """Which sequence a parameter of `forward` belongs to."""
    return _first(_SIDES, name)


def is_config(name: str) -> bool:
    pattern = r"config|^(cfg|conf|args?|opts?|options|hps?|h?param?s|hyper\w*|settings)$|_(cfg|args|params)$"
    return bool(re.search(pattern, words(name)))


def is_flag(name: str) -> bool:
    prefixed = re.search(r"^(is|use|has|with|apply|add|share|tie)_", words(name))
    topical = re.search(r"bias|mask|causal|^pre|^post|_first|sharing|learn(t|ed|able)|sinusoid", words(name))
    return bool(prefixed or (topical and not re.search("dim|size|len|num|drop", words(name))))


def switches_causality(name: str) -> bool:
    return bool(re.search("causal|mask|decoder|autoregress|future", words(name)))


def is_a_limit_on_length(name: str) -> bool:
    """A count of positions is none, since such a table may keep some rows for padding."""
    return bool(re.search(r"max.*(len|seq)|^(block_size|n_ctx|context_(len|length|size)|seq_len)$", words(name)))


def is_about_a_cache(name: str) -> bool:
    return bool(re.search(r"cache|past|^prev|(^|_)kvs?($|_)|^mems$|(incremental|layer)_state|history", words(name)))


def is_surely_d_model(name: str) -> bool:
    """And not just some width."""
    return bool(re.search(r"model|emb|^(d|dim|size|width|d_in|features|channels|units)$", words(name)))


def most_telling(known_as: list[str]) -> str:
    """Of the names that one value goes by, the first with a role; a mere width comes after any other role."""

    def vagueness(name: str) -> int:
        return 2 if not setting(name) else setting(name) in ("d_model", "hidden") and not is_surely_d_model(name)

    return min(known_as, key=vagueness)


def likeness(a: str, b: str) -> int:
    """How many words of one name begin like words of the other."""
    stems = [{word.replace("block", "layer")[:3] for word in words(name).split("_") if word} for name in (a, b)]
    initials = "".join(word[:1] for word in words(b).split("_"))
    short = words(a).removesuffix("_block").removesuffix("_layer")
    return len(stems[0] & stems[1]) + 2 * (len(short) > 1 and short.rstrip("n") in initials)


def is_a_mask(name: str) -> bool:
    return bool(re.search("(?i)mask|lens?$|length|pad", name)) and not re.search(OTHER_MASKS, name)
