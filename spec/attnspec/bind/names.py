"""Every pattern for a name, and what it suggests. Names are matched in snake_case, so `dModel` is `d_model`."""

import re
from collections.abc import Callable
from functools import cache

Table = dict[str, list[str]]  # each meaning with its patterns; the first meaning that matches decides

_COUNT = r"(n|nb|no|num|number|total)_?(of_)?"
_WIDTH = r"(dims?|dimension|size|width|depth|channels|features|units|len)"

_SETTINGS: Table = {
    "path": [r"path|(?<!pro)file|_dir$|ckpt|checkpoint$"],
    "initialiser": [r"^init_(weights?|fn|func\w*|method)$|^weights?_init$"],
    "table": [r"^(pretrained_?)?(emb\w*_)?(weights?|matrix|vectors)$|glove|word2vec"],  # of pretrained embeddings
    "rate": [r"^(lr|learning_rate|weight_decay)$"],
    "betas": [r"^betas$"],
    "loss": [r"criterion|^loss(_f\w*)?$"],
    "smoothing": [r"smooth"],
    "activation": [rf"(activ|(^|_)act(_|$))(?!.*({_WIDTH}|experts)$)"],
    "marker": [r"^(sos|bos|eos|unk|cls|sep|start|end)_(token_)?(id|idx|index)$"],  # the id of a special token
    "dtype": [r"dtype"],
    "image": [r"^(img|image|im)_?(size|shape|res\w*|side|height|width|h|w)$|^(chw|resolution)$"],
    "patch": [r"(^|_)patch_?(size|side|height|width|h|w)$|^patch$"],
    "patches": [rf"^{_COUNT}patches$"],
    "grid": [r"^(grid|fmap)_(size|shape)$"],  # of a feature map
    "kernel": [r"kernel(_size)?$"],
    "stride": [r"stride$"],
    "top_k": [r"^top_?k$|experts_per_tok|(activ\w+|selected)_experts$"],  # how many experts a token gets
    "experts": [rf"^{_COUNT}(\w+_)?experts$"],
    "batch": [r"batch_?size|^(bs|bsz)$"],
    "dropout": [r"drop|^(p|dp|rate|prob)$"],
    "epsilon": [r"(?<!st)eps"],
    "device": [r"device"],
    "padding": [r"pad(?!.*(size|len))"],
    "scale": [r"scal|temp"],
    "base": [r"base|theta"],  # of the sinusoids
    "ratio": [rf"ratio|mult|factor|expan(d|sion)(?!_{_WIDTH})"],
    "max_len": [
        r"max.*(len|seq|pos|token|step|sent|word|time)",
        r"^pe_|block_size|context|ctx|position|len(gth)?s?$|seq|steps|pad|^win(dow)?_size$|frames$",
    ],
    "vocab": [
        r"voc(?!.*emb.*dim)|tokeni[sz]er$",
        r"^(v|chars|[is]to[is]|word2\w+)$|(_to_|2)(i|id|idx|index|ix)$",
        r"(dict|token|word)s?_(size|num|count)",
        rf"^{_COUNT}(src_|tgt_|trg_|input_|output_|source_|target_)?(tokens?|words?|embeddings|chars|symbols)$",
    ],
    "kv_heads": [r"(kv|key_value).*(head|group)|groups?$"],
    "d_v": [rf"^(d|dim|depth|size)_?(v|values?)$|^n_v$|^(v|values?)_?(head_)?{_WIDTH}$"],
    "d_k": [
        rf"^(d|dim|depth|size)_?(k|q|qk|kq|kv|qkv|keys?|query|h)$|^n_k$|^(k|q|qk|kq|qkv|keys?|query)_?{_WIDTH}$",
        rf"head_?{_WIDTH}|^(d|dim|size|depth)_?(per_)?head|per_head",
    ],
    "h": [r"head|^(h|nh|n_h)$"],
    "d_ff": [
        r"ff(?!.*(in|out)puts?$)|feed_?forward|inner|intermediate|filter",
        r"^(d_)?(mlp|pf|fc|dense|forward|expan\w+?|mid\w*?)(_|$)|_(mlp|fc)$",
    ],
    "N": [
        rf"^{_COUNT}.*(layer|block|enc|dec|stack)|(layers?|blocks?|stacks?)_?(num|count|n)$",
        r"(layers|blocks)$|^(n|nx|n_x|depth|l)$|(enc|dec|coder|cls|former)_depth$",
    ],
    "hidden": [r"hid"],  # d_model in some code, d_ff in other code
    "d_model": [rf"model|emb|norm\w*_shape|ff.*puts?$|^(d|c|e|n_state)$|^d_|{_WIDTH}"],
    "classes": [r"class|label|outputs?$"],
}
_ARGUMENTS: Table = {
    "flag": [
        r"^(is|use|return|need|with|get|apply)_|^output_(attentions|hidden_states)|train|causal$|^masked$|verbose"
    ],
    "padding": [r"pad\w*_(id|idx|index|token)"],
    "mask": [
        r"mask|pad(?!ded)|valid|keep|allow|visible|blocked|hide|ignore|forbid",
        r"^(?!max).*((?<!seq_)len|lens|lengths?)$",
    ],
    "weight": [r"^w_?[qkvo]$|^[qkvo]_(proj_)?(weight|w)$|^w_?(query|key|value|out)$"],
    "positions": [r"(^|_)pos(ition)?s?(_ids?)?$(?<!start_pos)", r"^time_?steps$"],
    "segments": [r"seg|type"],
    "zero": [r"start|offset|(layer|step)_?(idx|id|index)?$"],  # 0 is a safe value for these
    "none": [r"cache|past|^prev|^mems$|^state(?!s$)|label|freqs|^(cos|sin)$|rope|rotary"],  # and None for these
}
_SIDES: Table = {
    "value": [r"^(v|val|values?)(_|$)|_(v|values?)$"],
    "key": [r"^(k|keys?)(_|$)|_(k|keys?)$"],
    "query": [r"^(q|query|queries)(_|$)|_(q|query|queries)$"],
    "source": [r"src|source|mem|context|ctx|cross|kv|(^|_)e(nc\w*)?(_|$)(?!.*dec)|dec\w*_enc"],
    "target": [r"tgt|trg|tar|dec|self|causal|look|future|subsequent|peak|^y$"],
}
_PARTS: Table = {
    "embedding": [r"embed|^sequential (src|source|tgt|trg|target)"],
    "norm": [r"norm"],
    "output": [r"generator|^linear\b"],
    "feed-forward": [r"feed_?forward"],
}


@cache
def words(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower().strip("_").replace("msk", "mask")


def _looked_up(table: Table, name: str) -> str | None:
    return next((each for each, patterns in table.items() if re.search("|".join(patterns), words(name))), None)


@cache
def meaning(name: str) -> str | None:
    """What the name of a constructor's parameter, a config's field or a global suggests, such as "d_model"."""
    found = _looked_up(_SETTINGS, name)
    names_a_kind = re.search(r"^(?!(n|num|d|dim)_).*_(type|kind|name|mode)$", words(name))
    return None if names_a_kind and found in ("d_model", "max_len") else found  # `model_type` is no width


def meaning_in_call(name: str) -> str | None:
    """What the name of a parameter of `forward` suggests, such as "mask". None for a name that may be a sequence's."""
    return _looked_up(_ARGUMENTS, name)


def side(name: str) -> str | None:
    """Which sequence a parameter of `forward` is named for: "query", "key", "value", "source" or "target"."""
    return _looked_up(_SIDES, name)


def part(annotation: str, name: str) -> str | None:
    """The kind of module that a constructor's parameter asks for."""
    return _looked_up(_PARTS, f"{annotation.rpartition('.')[2]} {name}")


def _matches(pattern: str, unless: str | None = None) -> Callable[[str], bool]:
    """A test of whether a name has this pattern in it, and not the pattern `unless`."""
    return lambda name: bool(re.search(pattern, words(name))) and not (unless and re.search(unless, words(name)))


# Settings
is_config = _matches(r"config|^(cfg|conf|args?|opts?|options|hps?|h?param?s|hyper\w*|settings)$|_(cfg|args|params)$")
is_surely_d_model = _matches(r"model|emb|^(d|dim|size|width|d_in|features|channels|units)$")
may_be_colours = _matches(r"^((in|(n_|num_)?input|img|image|num|n)_?(chan\w*|ch|c)|channels)$")
is_a_dimension = _matches(r"dim")
is_a_size = _matches(r"^(n|d|num|dim)_|_(size|dim|num|count|heads?|len|rate|p|voc\w*)$")
is_a_shape = _matches(r"shape$")
is_a_count = _matches(r"^n$|^(n|num)_")
is_a_list_of_sizes = _matches(r"(size|dim|width|len|length)s$|_list$|_per_layer$")
is_a_limit_on_length = _matches(r"max.*(len|seq)|^(block_size|n_ctx|context_(len|length|size)|seq_len)$")
is_a_tokenizer = _matches(r"tokeni[sz]er(_?fast)?$|^(tiktoken|spm|sentencepiece)$")
is_a_secret = _matches(r"key|token|secret|pass_?w|auth|credential")

# Flags
_starts_like_a_flag = _matches(r"^(is|use|has|with|apply|add|share|tie)_")
_names_a_design = _matches(
    r"bias|mask|causal|^pre|^post|_first|sharing|learn(t|ed|able)|sinusoid", unless=r"dim|size|len|num|drop"
)
turns_a_part_on = _matches(r"causal|^(is|use|has|with|apply|add)_(?!.*(cache|flash|check|moe|cuda|gpu))")
says_causal = _matches(r"(?<!non)(?<!non_)causal")
switches_causality = _matches(r"causal|mask|decoder|autoregress|future")

# Parameters of `forward`
is_a_number = _matches(r"size|len|ratio|max|steps|^(n|bs|bsz)$")  # here `seq` and `context` are sequences, not lengths
is_a_width = _matches(r"^d_|dim|size|depth")
is_the_batch = _matches(r"^(batch(_?size)?|bs|bsz|b)$")
is_a_signal = _matches(r"img|image|pixel|(^|_)mels?(_|$)|audio|spectro")
is_a_complex_rotary_table = _matches(r"^freqs?_(cis|complex)$")
is_labels = _matches(r"label")
is_about_a_cache = _matches(r"cache|past|^prev|(^|_)kvs?($|_)|^mems$|(incremental|layer)_state|history")
says_cache = _matches(r"cache")
is_plainly_the_source = _matches(r"^s(rc|ource)")
is_plainly_the_target = _matches(r"^t(gt|rg|arget)")

# Masks
is_a_torch_mask_keyword = _matches(r"^((src|tgt|memory)_key_padding|tgt)_mask$")
is_plainly_a_source_mask = _matches(r"^(src|source)_(\w+_)?mask$", unless=r"tgt|trg|tar|dec")
is_plainly_a_target_mask = _matches(r"^(tgt|trg|target)_(\w+_)?mask$", unless=r"src|source|enc|mem|cross")
_OTHER_MASKS = r"head|layer|token|loss|label|channel|drop|mlm|quer|^q_"
is_a_mask = _matches(r"mask|lens?$|length|pad", unless=_OTHER_MASKS)
masks_something_else = _matches(_OTHER_MASKS)
says_mask = _matches(r"mask")
says_padding = _matches(r"pad")
says_lengths = _matches(r"len")
mentions_masking = _matches(r"mask|pad|len")
is_a_mask_of_keys = _matches(r"pad|key|valid")

# Modules, classes and functions
is_an_embedding = _matches(r"emb|^(src|source|tgt|trg|target)")
says_embedding = _matches(r"embed")
is_a_norm = _matches(r"norm")
asks_for_a_norm = _matches(r"norm|ln")
is_about_positions = _matches(r"pos|seg")
asks_for_positions = _matches(r"pos|seg|pe")
is_about_attention = _matches(r"att")
is_a_small_part = _matches(r"(layer|rms)_?norm|feed_?forward|ffn|position|(^|_)mo_?e_?(mlp|layer|block)?$")
is_a_wrapper = _matches(r"residual|wrapper")
may_be_a_window = _matches(r"window|^win_|sliding|^local_(att|size)")
works_on_heads = _matches(r"rot|rope|rel")  # rotary and relative positions
says_loss = _matches(r"loss|entropy|criterion")
may_be_the_projection = _matches(r"proj|logit|head|out|linear|generator")
is_the_projection = _matches(r"^project(ion)?$")
is_a_script = _matches(r"train|main|eval")
mentions_gpu_or_files = _matches(r"cuda|file|serialization")


def is_flag(name: str) -> bool:
    return _starts_like_a_flag(name) or _names_a_design(name)


def most_telling(known_as: list[str]) -> str:
    """Of the names that one value goes by, the first with a meaning. A vague width comes after any other meaning."""

    def vagueness(name: str) -> tuple[bool, bool]:
        return not meaning(name), meaning(name) in ("d_model", "hidden") and not is_surely_d_model(name)

    return min(known_as, key=vagueness)


def likeness(a: str, b: str) -> int:
    """How many words of one name begin like words of the other. It counts for two if `a` abbreviates `b`."""
    stems = [{word.replace("block", "layer")[:3] for word in words(name).split("_") if word} for name in (a, b)]
    initials = "".join(word[:1] for word in words(b).split("_"))
    short = words(a).removesuffix("_block").removesuffix("_layer")
    abbreviates = len(short) > 1 and short.rstrip("n") in initials  # `ffn` stands for FeedForward too
    return len(stems[0] & stems[1]) + (2 if abbreviates else 0)
