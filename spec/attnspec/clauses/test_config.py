"""Reading the tutorials' config files."""

import json

from attnspec.gateway.cases import tutorial_configs
from attnspec.rules import clause

BASE = {"d_model": 512, "h": 8, "d_k": 64, "d_v": 64, "dropout": 0.1}
STACK = {"N": 6, "d_ff": 2048, "max_seq_len": 512, "vocab_size": 32000}
SECRET = "sk-3Hn8Kd5Vq2Zx7Lm4Wc9Tb6Ry"


def model(**values):
    return "[model]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())


def assert_sizes(config, content, wanted, name="config.toml"):
    outcome = config.read(name, content)
    assert outcome.error is None, f"Reading {name} for {wanted} raised {type(outcome.error).__name__}."
    sizes = {key: (outcome.value or {}).get(key) for key in wanted}
    assert sizes == wanted, f"{name} gave {sizes}, but should give {wanted}."


def assert_refused(config, files):
    for name, (content, key) in files.items():
        outcome = config.read(name, content)
        assert outcome.error is not None, f"{name} was accepted."
        assert "\n" not in outcome.message, f"The message for {name} is not one line."
        assert name in outcome.message and key in outcome.message, f"The message should name {name} and {key!r}."


@clause("config.tutorials", source="the tutorials")
def test_the_tutorials_files_are_read_as_they_are(config):
    """The tutorials' three files, TOML and JSON, give the base model's sizes."""
    for name, content in tutorial_configs().items():
        assert_sizes(config, content, BASE if name == "config.toml" else BASE | STACK, name)
    other = {"d_model": 60, "h": 3, "d_k": 7, "d_v": 5, "d_ff": 90, "N": 2, "dropout": 0, "max_seq_len": 9}
    assert_sizes(config, json.dumps({"model": other}), other, "config.json")


@clause("config.windows", source="the tutorials")
def test_a_file_from_windows_reads_the_same(config):
    """A byte-order mark and CRLF line ends change nothing, nor do the no-break spaces of text copied from the web."""
    for name, content in tutorial_configs().items():
        assert_sizes(config, b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"), BASE, name)
        assert_sizes(config, content.decode().replace(" ", "\xa0"), BASE, name)


@clause("config.sections", source="the tutorials")
def test_either_section_may_stand_alone(config):
    """A file may hold the model section without the api section, or the other way round."""
    assert_sizes(config, model(**BASE), BASE)
    outcome = config.read("config.toml", '[api]\nbase_url = "https://gateway.invalid"\nmodel_id = "m"\n')
    assert outcome.error is None and outcome.value is None, "An api section alone should be read, and give no sizes."


@clause("config.head-width", paper="3.2.2")
def test_head_widths_default_to_a_share_of_the_model(config):
    """d_k and d_v default to d_model/h. Stated widths are kept even where h·d_k ≠ d_model, as in Table 3 (B)."""
    assert_sizes(config, model(d_model=512, h=4), {"d_k": 128, "d_v": 128})
    assert_sizes(config, model(d_model=512, h=8, d_k=16), {"d_k": 16, "d_v": 64})
    assert_sizes(config, model(d_model=512, h=7, d_k=64, d_v=32), {"d_k": 64, "d_v": 32})


DISAGREEING = {
    "heads.toml": (model(d_model=512, h=8, n_heads=4), "n_heads"),
    "names.toml": ('[api]\nmodel_name = "a"\nmodel_id = "b"\n', "model_id"),
}


@clause("config.spellings", source="the tutorials")
def test_both_spellings_mean_the_same(config):
    """`n_heads` is `h`, and `model_name` is `model_id`. A file in which the two disagree is refused."""
    assert_sizes(config, model(d_model=512, n_heads=4), {"h": 4})
    assert_sizes(config, model(d_model=512, n_heads=4, h=4), {"h": 4})
    assert_refused(config, DISAGREEING)


MISTAKES = {
    "indivisible.toml": (model(d_model=512, n_heads=7), "d_model"),
    "half-stated.toml": (model(d_model=512, h=7, d_k=64), "d_v"),
    "misspelt.toml": (model(d_model=512, n_head=8), "n_head"),
    "unknown.toml": (model(d_model=512, h=8, colour="red"), "colour"),
    "section.toml": ("[modle]\nd_model = 512\n", "modle"),
    "no-section.toml": ("d_model = 512\nh = 8\n", "d_model"),
    "misplaced.toml": ('[api]\nkey_name = "MY_KEY"\n', "key_name"),
    "absent.toml": (model(h=8), "d_model"),
    "quoted.toml": (model(d_model="512", h=8), "d_model"),
    "boolean.toml": (model(d_model=512, n_heads=True), "n_heads"),
    "zero.toml": (model(d_model=512, n_heads=0), "n_heads"),
    "percent.toml": (model(d_model=512, h=8, dropout=10), "dropout"),
    "forever.toml": ("[api]\ntimeout = inf\n", "timeout"),
    "twice.json": ('{"model": {"d_model": 512, "h": 8, "d_model": 64}}', "d_model"),
    "flat.json": ('{"model": "gpt-4o-mini"}', "model"),
    "syntax.toml": ("[model]\nd_model: 512\n", "line 2"),
    "syntax.json": ("{\n'model': {}}", "line 2"),
    "utf16.toml": (model(**BASE).encode("utf-16"), "UTF-8"),
    "nowhere.toml": (None, ""),
}


@clause("config.mistakes", source="the tutorials")
def test_a_mistake_gets_one_line(config):
    """A width that h does not divide, a misspelt key or a wrong type gets one line that names the file and the key."""
    assert_refused(config, MISTAKES)


HUGE = {
    "wide.toml": (model(d_model=2**24, h=8), "d_model"),
    "many-heads.toml": (model(d_model=512, h=4096, d_k=4096, d_v=1), "d_k"),
    "deep.toml": (model(d_model=512, h=8, N=10**9), "N"),
    "long.toml": (model(**BASE) + "#" * 2**20, ""),
}


@clause("config.limits", source="the tutorials")
def test_absurd_sizes_are_refused(config):
    """Sizes that would exhaust memory, alone or as h·d_k, are refused on reading, as is a file past 1 MiB."""
    assert_refused(config, HUGE)


PASTED = {
    "as-name.toml": (f'[env]\nkey_name = "{SECRET}"\n', "key_name"),
    "as-list.toml": (f'[api]\napi_key = ["{SECRET}"]\n', "api_key"),
    "by-another-name.toml": (f'[api]\napikey = "{SECRET}"\n', "apikey"),
    "as-key.toml": (f"[api]\n{SECRET} = true\n", "api"),
    "unquoted.toml": (f"[api]\napi_key = {SECRET}\n", "line 2"),
}


@clause("config.secrets", source="the tutorials")
def test_a_refusal_never_quotes_the_key(config):
    """A key pasted into the wrong place is refused without being quoted."""
    assert_refused(config, PASTED)
    for name, (content, _) in PASTED.items():
        outcome = config.read(name, content)
        error = outcome.error
        leaked = SECRET[3:15] in f"{outcome.printed} {error!r} {error} {error.__cause__} {error.__context__}"
        assert not leaked, f"The error for {name} shows the key."


# The rest is asked of the reference alone. The tutorials' files leave another reader free to differ.

TWO_NAMES = {
    "layers.toml": (model(d_model=512, h=8, N=6, n_layers=2), "n_layers"),
    "limits.toml": ("[api]\nmax_tokens = 100\nmax_completion_tokens = 100\n", "max_completion_tokens"),
}


@clause("config.other-names", source="the reference")
def test_a_setting_with_two_names_takes_one(subject):
    """`n_layers` is `N`, and the two must agree. `max_tokens` and `max_completion_tokens` exclude each other."""
    (reference,) = subject.of("config")
    assert_sizes(reference, model(d_model=512, h=8, n_layers=2), {"N": 2})
    assert_refused(reference, TWO_NAMES)


SLIPS = {
    "swapped.toml": (model(**BASE) + '[evn]\nkey_name = "MY_KEY"\n', "evn"),
    "plural.toml": ('[apis]\nbase_url = "https://gateway.invalid"\nretries = 2\n', "apis"),
    "capitals.toml": ("[MODEL]\nd_model = 512\nh = 8\n", "MODEL"),
    "beside.toml": (model(d_model=512, h=8) + "[modl]\ndropout = 0.3\n", "modl"),
    "both-misspelt.toml": ("[modle]\ndmodel = 512\n", "modle"),
    "spelt-out.toml": ('[environment]\nkey_name = "MY_KEY"\n', "environment"),
    "with-own.toml": (model(d_model=512, h=8, n_layer=2) + "[train]\nepochs = 3\n", "n_layer"),
    "within.toml": (model(**BASE) + "[model.encoder]\nN = 2\n", "encoder"),
    "list.json": ("[]", "top level"),
    "loose.toml": ("seed = 1\n" + model(**BASE), "seed"),
}


@clause("config.own-sections", source="the reference")
def test_a_section_of_the_users_own_is_passed_over(subject):
    """A section such as `[train]` is passed over. One that misspells `model`, `api` or `env` is refused."""
    (reference,) = subject.of("config")
    for own in (
        "[train]\nepochs = 3\ndropout = 0.3\ntimeout = inf\n[train.adam]\nbetas = [0.9, 0.98]\n",
        "[data]\nvocab_size = 100\n[eval]\n",
        '[[runs]]\nname = "a"\n[[runs]]\nname = "b"\n',
        '[app]\nport = 80\n[amp]\nenabled = true\n[venv]\npath = ".venv"\n',
        "[model_big]\nd_model = 1024\nh = 16\n",
    ):
        assert_sizes(reference, model(**BASE) + own, BASE)
    assert_sizes(reference, json.dumps({"train": {"epochs": 3}, "model": BASE}), BASE, "config.json")
    assert_refused(reference, SLIPS)


@clause("config.messages", source="the tutorials")
def test_each_message_names_the_remedy(subject, snapshot):
    """Each of the reference's refusals says what to write instead."""
    (reference,) = subject.of("config")
    files = DISAGREEING | MISTAKES | HUGE | PASTED | TWO_NAMES | SLIPS
    assert [reference.read(name, content).message for name, (content, _) in files.items()] == snapshot
