"""An error in attnspec's own observers says whose it is, and is neither a fault of the user's nor a pass."""

import pytest
from torch.nn.functional import scaled_dot_product_attention

from attnspec.observe import assembly, observation, rotary_tables, shapes, specimen
from attnspec.observe.specimen import Recipe
from planted import PROGRAMS, check, reported


def broken(*args):
    raise IndexError("a slip")


@pytest.mark.parametrize(
    ("module", "name"), [(observation, "offered"), (assembly, "components_of"), (assembly, "observe_model")]
)
def test_an_observers_error_is_reported_as_ours(module, name, monkeypatch):
    monkeypatch.setattr(module, name, broken)
    result = check(PROGRAMS / "models" / "feed_forward.py")
    assert result.verdict == "incomplete" and reported(result, "fault") == []
    (reason,) = (component.reason for component in result.components if not component.checked)
    assert reason.startswith("attnspec stopped on an error of its own") and "IndexError: a slip" in reason


def test_an_error_in_drawing_weights_is_not_blamed_on_the_constructor(monkeypatch):
    monkeypatch.setattr(specimen, "_redraw", broken)
    result = check(PROGRAMS / "models" / "feed_forward.py")
    assert result.verdict == "incomplete" and reported(result, "fault") == []
    (reason,) = (component.reason for component in result.components if not component.checked)
    assert "a slip" in reason and reason.endswith("Please report it.")


def test_an_error_in_the_shape_table_is_reported_as_ours(monkeypatch):
    monkeypatch.setattr(shapes, "_table", broken)
    recipe = Recipe("Attention", lambda s: scaled_dot_product_attention, lambda module, q, k, v: module(q, k, v))
    tables, (reason,) = shapes.shape_tables([recipe], {})
    assert tables == [] and reason.startswith("Attention: attnspec stopped on an error of its own")


def test_an_error_in_following_a_rotary_table_is_not_hidden(monkeypatch):
    monkeypatch.setattr(rotary_tables, "_grows", broken)
    result = check(PROGRAMS / "rotary" / "halves_normed.py")
    assert result.verdict == "incomplete" and reported(result, "fault") == []


@pytest.mark.parametrize("line", ["torch.arange(8.0).sin()", "torch.sin(input=torch.ones(2, 2))"])
def test_any_other_sine_does_not_hide_a_fault_in_a_rotary_table(line, tmp_path):
    source = (PROGRAMS / "rotary" / "halves_normed.py").read_text("utf-8")
    source = source.replace("* self.inv_freq.float()", ".half() * self.inv_freq.half()")
    path = tmp_path / "model.py"
    path.write_text(source.replace("        exponents =", f"        {line}\n        exponents ="), "utf-8")
    assert reported(check(path), "fault") == ["rope-angles-half"]
