"""Read a TOML or JSON config. No message quotes a value from the file, since any of them may be a pasted key."""

import json
import tomllib
from difflib import SequenceMatcher, get_close_matches
from pathlib import Path
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, SecretStr, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

MAX_BYTES = 2**20
MAX_WIDTH = 4096  # of d_model, h·d_k and h·d_v: one attention layer then holds at most 256 MiB of float32
VARIABLE = r"^[A-Za-z_][A-Za-z0-9]{0,23}(_[A-Za-z0-9]{0,24})*$"  # a longer unbroken run is a key, not its name


class ConfigError(Exception):
    """One line that names the file, the key and the remedy."""


def _size(limit: int, default: Any = ..., **options: Any) -> Any:
    return Field(default, ge=1, le=limit, description=f"a whole number from 1 to {limit}, without quotes", **options)


def _text(what: str, **options: Any) -> Any:
    return Field(default=None, description=f"{what}, in quotes", **options)


def _refusal(key: str, remedy: str) -> PydanticCustomError:
    return PydanticCustomError("refused", "{remedy}", {"key": key, "remedy": remedy})


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, hide_input_in_errors=True)

    @classmethod
    def spellings(cls) -> dict[str, str]:
        """Each key that a file may use, and the field that it sets."""
        return {
            str(key): name
            for name, field in cls.model_fields.items()
            for key in getattr(field.validation_alias, "choices", [name])
        }

    @classmethod
    def nearest(cls, key: str) -> str | None:
        """The key of this section that is spelt most like this one, if any is close."""
        known = {spelling.lower(): spelling for spelling in cls.spellings()}
        close = get_close_matches(key.lower(), known, n=1, cutoff=0.7)
        return known[close[0]] if close else None

    @model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        spellings = cls.spellings()
        first: dict[str, str] = {}
        for key, value in given.items():
            other = first.setdefault(spellings.get(key) or key, key)
            if other != key and given[other] != value:
                raise _refusal(key, f"disagrees with {other}, which is the same setting; keep one of them")
        return {key: given[key] for key in first.values()}


class Model(Section):
    """The sizes, by the paper's names. Once validated, no field is 0 but dropout."""

    d_model: int = _size(MAX_WIDTH)
    h: int = _size(MAX_WIDTH, validation_alias=AliasChoices("h", "n_heads"))
    d_k: int = _size(MAX_WIDTH, 0)
    d_v: int = _size(MAX_WIDTH, 0)
    d_ff: int = _size(2**16, 0)
    N: int = _size(128, 6, validation_alias=AliasChoices("N", "n_layers"))
    dropout: float = Field(0.1, ge=0, lt=1, description="a number from 0 to below 1, without quotes")
    max_seq_len: int = _size(2**20, 512)
    vocab_size: int = _size(2**20, 32000)

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        share, rest = divmod(self.d_model, self.h)
        if rest and not (self.d_k and self.d_v):
            remedy = "choose a number of heads that does, or state d_k and d_v"
            raise _refusal("d_model", f"{self.h} heads (h, n_heads) do not divide {self.d_model}; {remedy}")
        self.d_k, self.d_v, self.d_ff = self.d_k or share, self.d_v or share, self.d_ff or 4 * self.d_model
        for key, width in (("d_k", self.h * self.d_k), ("d_v", self.h * self.d_v)):
            if width > MAX_WIDTH:
                raise _refusal(key, f"h·{key} is {width}, past the limit of {MAX_WIDTH}; lower h or {key}")
        return self


class Api(Section):
    base_url: str | None = _text("the gateway's address", repr=False)
    model: str | None = _text("a model's name", validation_alias=AliasChoices("model_name", "model_id", "model"))
    embedding_model: str | None = _text("a model's name")
    api_key: SecretStr | None = _text("the key", strict=False)
    timeout: float = Field(default=30.0, gt=0, le=3600, description="seconds, above 0 and up to 3600, without quotes")
    max_tokens: int = _size(2**20, 128)
    max_completion_tokens: int | None = _size(2**20, None)
    allow_http: bool = Field(default=False, description="true or false, without quotes")

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if self.max_completion_tokens and "max_tokens" in self.model_fields_set:
            raise _refusal(
                "max_completion_tokens", "takes the place of max_tokens; keep the one that the model accepts"
            )
        return self


class Env(Section):
    key_name: str | None = _text("the name of the variable that holds the key, not the key itself", pattern=VARIABLE)


class Config(Section):
    model: Model | None = None
    api: Api = Field(default_factory=Api)
    env: Env = Field(default_factory=Env)

    @model_validator(mode="before")
    @classmethod
    def _without_own_sections(cls, given: Any) -> Any:
        """A section of the user's own is for their other programs. A misspelling of ours would lose its settings."""
        if not isinstance(given, dict):
            return given
        others = [name for name, value in given.items() if name not in SECTIONS and _tables(value)]
        for name in others:
            keys = [key for table in _tables(given[name]) for key in table]
            for ours, section in SECTIONS.items():
                if _looks_like(name.lower(), ours, ours in given) and any(map(section.nearest, keys)):
                    raise _refusal(name, f"unknown section; did you mean {ours}? If it is your own, rename it")
        return {name: value for name, value in given.items() if name not in others}


SECTIONS: dict[str, type[Section]] = {"model": Model, "api": Api, "env": Env}


def _tables(value: Any) -> list[dict[str, Any]]:
    """Those of a [section], or of a repeated [[section]]."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _looks_like(name: str, ours: str, beside_ours: bool) -> bool:
    """A slip of the finger, or a longer name in place of ours: [environment], but not [model_big] beside [model]."""
    slip = abs(len(name) - len(ours)) <= 1 and SequenceMatcher(None, name, ours).ratio() > 0.65  # two letters in three
    return slip or (name.startswith(ours) and not beside_ours)


def load_config(path: str | Path) -> Config:
    """Read a file as JSON if its name ends in .json, and as TOML otherwise."""
    language = "JSON" if Path(path).suffix.lower() == ".json" else "TOML"
    try:
        text = read_text(Path(path))
        data = json.loads(text, object_pairs_hook=_unrepeated) if language == "JSON" else tomllib.loads(text)
        return Config.model_validate(data)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the spelling is what to mend.
        problem = _explain(min(error.errors(), key=lambda found: found["type"] != "extra_forbidden"))
    except (ValueError, RecursionError) as error:
        problem = f"not valid {language}: {error}; mend the syntax there"
    raise ConfigError(f"{path}: {problem}")  # outside the handlers, so that no chained error holds the file's text


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) <= MAX_BYTES:
            return text.replace("\xa0", " ")  # what a web page gives for a space
        problem = "larger than the limit of 1 MiB; check that it is the right file"
    except OSError as error:
        problem = f"{error.strerror}; check the path"
    except UnicodeDecodeError:
        problem = "not UTF-8 text; save it again with the encoding UTF-8"
    raise ConfigError(f"{path}: {problem}")


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{_shown(key)} is given twice")
        table[key] = value
    return table


def _shown(key: str) -> str:
    return key if key.isprintable() and len(key) <= 24 else f"{key[:4]!r}…"


def _explain(error: ErrorDetails) -> str:
    where = [str(step) for step in error["loc"]]
    if error["type"] == "refused":
        return f"{'.'.join(map(_shown, [*where, error['ctx']['key']]))}: {error['msg']}"
    name = ".".join(map(_shown, where)) or "top level"
    if error["type"] == "model_type":
        return f"{name}: write a section of keys and values here"
    section = SECTIONS.get(where[0], Config)
    if error["type"] == "extra_forbidden":
        return f"{name}: unknown key; {_instead(where[-1], section)}"
    wanted = section.model_fields[section.spellings()[where[-1]]].description
    return f"{name}: {'missing; add' if error['type'] == 'missing' else 'not allowed; write'} {wanted}"


def _instead(key: str, section: type[Section]) -> str:
    for home, other in SECTIONS.items():
        if key in other.spellings():
            return f"move it to the {home} section"
    if nearest := section.nearest(key):
        return f"did you mean {nearest}?"
    return f"remove it, move it to a section of your own, or use one of {', '.join(section.spellings())}"
