"""Every format, from made-up records."""

import base64
import csv
import io
import json
import math
import re
import sys
import zlib
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from attnspec.report import FORMATS, Run, heatmap, html, render, terminal, text
from attnspec.report.outcomes import COMPLETE, outcome
from attnspec.report.words import obstacles
from attnspec.result import Component, Picture, Result, ShapeTable, Stage
from attnspec.settings import Waiver
from records import CAUSAL, finding, result

UNBUILT = Component("Decoder", "stack", False, "it needs `size`: type model.py:Decoder(size=8)")
CLASS = Run(
    [
        result(finding(), finding("pre-norm", "Layer"), target="ann/model.py"),
        result(target="李明/model.py"),
        result(finding(), finding("mask-ignored"), target="cy/model.py"),
        Result("di/model.py", reason="it ran out of time"),
    ]
)


def test_the_compact_verdict():
    record = result(
        finding(),
        finding("causal-sees-future", "Decoder", file="m.ipynb", cell=4, line=2, source=None, picture=CAUSAL),
        finding("empty-row-nan", file=None, line=None, source=None),
        finding("pre-norm", "EncoderLayer"),
        finding("pre-norm", "DecoderLayer"),
        finding("norm-shared", "Block", waived="as in ALBERT"),
        components=[Component("Attention", "multi-head", True, assumed="Attention(24, 4), batch first"), UNBUILT],
        notes=["training code was skipped"],
    )
    assert text.verdict(record).splitlines() == [
        "model.py:23  fault  scale-d-model  [demo.rule]",
        "  It divides by √24.",
        "    23 | e = q @ k / width",
        "  help: divide by √6.",
        "",
        "m.ipynb:cell 4:2  fault  causal-sees-future  [demo.rule]",
        "  It divides by √24.",
        "    Who sees whom (# where the row sees the column)",
        "    expected    observed",
        "    # . .       # # .",
        "    # # .       # # #",
        "    # # #       # # #",
        "  help: divide by √6.",
        "",
        "assumed: Attention(24, 4), batch first",
        "hazards: empty-row-nan (Attention)",
        "variants: pre-norm (EncoderLayer, DecoderLayer)",
        "waived: norm-shared (Block): as in ALBERT",
        "note: training code was skipped",
        "not checked: Decoder: it needs `size`: type model.py:Decoder(size=8)",
        "fail: 2 components, 2 clauses: 2 faults, 1 variant, 1 hazard, 1 not checked, 1 waived",
    ]


def test_a_variant_or_a_hazard_that_fails_the_run_is_given_in_full():
    hazard = text.verdict(result(finding("empty-row-nan", file=None, line=None), strict=True))
    assert hazard.startswith("model.py  hazard  empty-row-nan  [demo.rule]\n  It divides") and "hazards:" not in hazard
    assert "model.py:23  variant  pre-norm" in text.verdict(result(finding("pre-norm"), strict=True))


def test_a_class_ends_with_its_table():
    assert render(CLASS, "text").splitlines()[-12:] == [
        "target         verdict     causes",
        "ann/model.py   fail        scale-d-model",
        "李明/model.py  pass",
        "cy/model.py    fail        scale-d-model, mask-ignored",
        "di/model.py    incomplete  (not all checked)",
        "",
        "cause          level    targets",
        "scale-d-model  fault    2",
        "mask-ignored   fault    1",
        "pre-norm       variant  1",
        "",
        "4 targets: 1 pass, 2 fail, 1 incomplete",
    ]


def test_the_shape_table():
    stages = [Stage("input", "(B, L, d_model)", (2, 10, 512)), Stage("Q", "(B, h, L, d_k)", (2, 8, 10, 64), "m.py", 9)]
    assert text.shape_table(ShapeTable("Attention", stages, ["fused"])).splitlines() == [
        "Attention",
        "  input  (B, L, d_model)  (2, 10, 512)",
        "  Q      (B, h, L, d_k)   (2, 8, 10, 64)  m.py:9",
        "  note: fused",
    ]


@given(
    st.lists(st.sampled_from([UNBUILT, Component("A", "norm", True), Component("B", "norm", False)])),
    st.dictionaries(st.sampled_from(["a.b", "c.d"]), st.sampled_from(["passed", "broken", "unchecked"])),
    st.sampled_from([None, "no such file"]),
)
def test_an_incomplete_run_and_no_other_says_what_stopped_it(components, clauses, reason):
    record = Result("model.py", components=components, clauses=clauses, reason=reason)
    assert bool(obstacles(record)) == (record.verdict == "incomplete")
    assert (outcome(record, COMPLETE).status == "passed") == (record.verdict == "pass")


def test_json_has_the_fixed_fields_and_no_nan():
    picture = Picture("weights", "attention", [[1.0]], [[math.nan]])
    run = Run([result(finding(picture=picture)), Result("empty.py")], [Waiver("pre-norm", "Gone", "why")])
    report = json.loads(render(run, "json"), parse_constant=pytest.fail)
    first, second = report["targets"]
    assert (report["schema"], first["target"], first["verdict"]) == (1, "model.py", "fail")
    component = {"name": "Attention", "kind": "multi-head", "checked": True, "reason": None}
    assert first["components"][0].items() >= component.items()
    fields = ("level", "cause", "clause", "component", "file", "line", "message", "help")
    assert [first["findings"][0][field] for field in fields] == [
        *("fault", "scale-d-model", "demo.rule", "Attention", "model.py", 23, "It divides by √24.", "divide by √6.")
    ]
    assert first["findings"][0]["picture"]["observed"] == [[None]]
    assert second["verdict"] == "incomplete" and "no part of a Transformer" in second["reason"]
    assert report["stale_waivers"] == [{"cause": "pre-norm", "component": "Gone", "reason": "why"}]


def test_junit_has_a_case_for_each_clause_and_an_error_when_incomplete():
    record = result(finding(), finding("pre-norm", clause="demo.variant"), finding(clause="demo.waived", waived="old"))
    record.clauses["demo.same-mistake"] = "broken"
    record.components.append(UNBUILT)
    root = ElementTree.fromstring(render(Run([record]), "junit"))
    assert {case.get("name"): [child.tag for child in case] for case in root.iter("testcase")} == {
        "demo.other": [],
        "demo.rule": ["failure"],
        "demo.variant": ["system-out"],
        "demo.waived": ["skipped"],
        "demo.same-mistake": ["skipped"],
        "complete": ["error"],
    }
    assert root.attrib == {"name": "attnspec", "tests": "6", "failures": "1", "errors": "1"}


def test_github_annotations(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record = result(
        finding(file=str(tmp_path / "a,b.py"), message="100%\nwrong"),
        finding("empty-row-nan", file="m.ipynb", cell=3),
        finding("pre-norm", file=None, line=None),
        finding("norm-shared", waived="old"),
        reason="it stopped",
    )
    help = "%0Ahelp: divide by √6."
    assert render(Run([record]), "github").splitlines() == [
        f"::error file=a%2Cb.py,line=23,title=fault scale-d-model [demo.rule]::a,b.py:23: 100%25%0Awrong{help}",
        "::error title=not checked in model.py::model.py: it stopped",
        f"::warning file=m.ipynb,title=hazard empty-row-nan [demo.rule]::m.ipynb:cell 3:23: It divides by √24.{help}",
        f"::notice title=variant pre-norm [demo.rule]::model.py: It divides by √24.{help}",
        "1 target: 0 pass, 1 fail, 0 incomplete",
    ]


def test_csv_has_a_row_for_each_target_and_a_column_for_each_cause():
    assert render(CLASS, "csv").splitlines() == [
        "\ufefftarget,verdict,faults,variants,hazards,not_checked,waived,scale-d-model,mask-ignored,pre-norm,obstacle,reason",
        "ann/model.py,fail,1,1,0,0,0,1,0,1,,",
        "李明/model.py,pass,0,0,0,0,0,0,0,0,,",
        "cy/model.py,fail,2,0,0,0,0,1,1,0,,",
        "di/model.py,incomplete,0,0,0,1,0,0,0,0,,di/model.py: it ran out of time",
    ]


def tags(page):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


def test_the_page_is_self_contained_and_shows_lines_shapes_and_heat_maps():
    table = ShapeTable("Attention", [Stage("Q", "(B, h, L, d_k)", (2, 8, 10, 64))])
    positions = Picture("Positions", "positions", [[0.0, 1.0]], [[-1.0, math.inf]])
    record = result(finding(picture=CAUSAL), shapes=[table], pictures=[positions])
    record.components.append(Component("Attention", "multi-head", True, assumed="Attention(24, 4)"))
    for page in (render(Run([record]), "html"), render(Run([record, record]), "html"), html.fragment(record)):
        links = [value for _, given in tags(page) for key, value in given.items() if key in ("src", "href")]
        assert sum(link.startswith("data:image/png") for link in links) == 6 * page.count("<section")
        assert all(link.startswith(("data:", "#")) for link in links)
        assert "<mark>e = q @ k / width</mark>" in page and "(2, 8, 10, 64)" in page
        assert "Attention(24, 4)" in page
    assert not {"html", "body"} & {tag for tag, _ in tags(html.fragment(record))}


def test_a_heat_map_marks_exactly_the_cells_that_differ():
    *_, difference = heatmap.panels(CAUSAL)
    pixels = zlib.decompress(base64.b64decode(difference.image.partition(",")[2]).partition(b"IDAT")[2])
    red = [[tuple(pixels[10 * row + 1 + 3 * column :][:3]) == heatmap.RED for column in range(3)] for row in range(3)]
    assert red == [[0, 1, 0], [0, 0, 1], [0, 0, 0]]
    assert difference.caption == "2 of 9 cells"


def everywhere(word):
    found = finding(component=word, file=word, message=word, source=word, picture=Picture(word, "mask", [[1]], [[0]]))
    record = result(
        found,
        finding("pre-norm", word),
        finding("norm-shared", word, waived=word),
        target=word,
        components=[Component(word, "norm", False, word, word)],
        shapes=[ShapeTable(word, [Stage(word, word, (1,), word, 1)], [word])],
        notes=[word],
        reason=word,
    )
    return Run([record, record], [Waiver("pre-norm", word, word)])


PIECES = ["\n", "\r", "::error::", "##[error]", "\x1b[2J", "\x00", "\u202e", "\udcff", "\ufffe", "<script>", "]]>"]
PIECES += ['"', "'", " ", "\t", ";", ",", "=1+1", "@", "-", "%0A", "[/red]", "{{ 1 }}", "名", "&"]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join))
@example("".join(PIECES))
@example("::error::a\n::error::b")
@example("=a;=b")
def test_a_users_text_stays_text(word):
    hostile, plain = ({f: render(everywhere(each), f) for f in FORMATS} for each in (word, "plain"))
    for report in hostile.values():
        assert re.sub("\r?\n", "", report.removeprefix("\ufeff")).isprintable()
    assert not re.search(r"(?m)^\s*::|##\[", hostile["text"])
    assert json.loads(hostile["json"])["targets"][0]["target"] == word
    assert len(list(ElementTree.fromstring(hostile["junit"]).iter("testcase"))) == 7
    assert [(tag, set(given)) for tag, given in tags(hostile["html"])] == [
        (tag, set(given)) for tag, given in tags(plain["html"])
    ]
    commands = [re.findall(r"(?m)^::\w+ (?:(?:file|line|title)=[^:,]*,?)+::", r["github"]) for r in (hostile, plain)]
    assert len(commands[0]) == len(commands[1]) == len(hostile["github"].splitlines()) - 1
    for delimiter in ",;":
        rows = list(csv.reader(io.StringIO(hostile["csv"]), delimiter=delimiter))
        assert not [cell for row in rows for cell in row if cell.strip().startswith(tuple("=+-@"))]


def stream(monkeypatch, name, encoding="utf-8", tty=False):
    made = io.TextIOWrapper(io.BytesIO(), encoding)
    made.isatty = lambda: tty
    monkeypatch.setattr(sys, name, made)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    return made.buffer


@pytest.mark.parametrize("tty", [False, True])
def test_an_ascii_stream_gets_the_symbols_spelt(monkeypatch, tty):
    written = stream(monkeypatch, "stdout", "ascii", tty)
    terminal.show("√d_k in §3.2 of 名")
    assert written.getvalue() == b"sqrt d_k in Sec. 3.2 of \\u540d\n"


def test_a_terminal_gets_the_same_text_in_colour_unless_told_not_to(monkeypatch):
    report = render(Run([result(finding(source="x[/red] = y[bold] :smile:"))]), "text")
    written = stream(monkeypatch, "stdout", tty=True)
    terminal.show(report)
    assert "\x1b[1;31mfault  scale-d-model" in written.getvalue().decode()
    assert re.sub(r"\x1b\[[\d;]*m", "", written.getvalue().decode()) == report
    written = stream(monkeypatch, "stdout", tty=True)
    monkeypatch.setenv("NO_COLOR", "1")
    terminal.show(report)
    assert written.getvalue().decode() == report


@pytest.mark.parametrize(("tty", "counts"), [(True, [b"0/2", b"1/2", b"2/2"]), (False, [])])
def test_progress_shows_on_a_terminal_only(monkeypatch, tty, counts):
    written = stream(monkeypatch, "stderr", tty=tty)
    assert list(terminal.progress("ab", 2)) == ["a", "b"]
    assert re.findall(rb"\d/\d", written.getvalue()) == counts
