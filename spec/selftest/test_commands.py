"""The commands from end to end, each run in a folder where it must write nothing."""

import re
from subprocess import CompletedProcess

import pytest

from attnspec.cli import main
from commands import ROOT, attnspec, causes, make_spec, results
from load_helpers import notebook, tree
from planted import PROGRAMS, cases
from records import BAD, GOOD, write

CONFIGS = sorted((ROOT / "fixtures" / "attnspec_fixtures" / "configs").iterdir())
SOURCES = {str(case): case.source for case in cases()}
NOTHING = "def add(a, b):\n    return a + b\n"
# Its constructor takes an argument that nobody could guess.
LOCKED = GOOD.replace("n_heads):\n", "n_heads, flavour):\n        self.gain = {'plain': 1, 'hot': 3}[flavour[::-1]]\n")
LOCKED = LOCKED.replace("scores = q", "scores = self.gain * q")


@pytest.fixture
def user(tmp_path, monkeypatch, capsys):
    """Run a command in a folder with these files. Its workers fork from this process, which has torch already."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments, files=None):
        write(tmp_path, files or {})
        before = tree(tmp_path)
        done = CompletedProcess(arguments, main(list(map(str, arguments))), *capsys.readouterr())
        assert tree(tmp_path) == before
        return done

    return command


def faults(result, *fields):
    return [tuple(f[field] for field in fields) for f in result["findings"] if f["level"] == "fault"]


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """One run over many kinds of target, which shares the import of torch."""
    folder = tmp_path_factory.mktemp("targets")
    imports, _, definition = BAD.partition("class ")
    files = {
        "empty.py": "",
        "nothing.py": NOTHING,
        "locked.py": LOCKED,
        "project/layers/attention.py": BAD,
        "project/train.py": "open('weights.pt', 'w').close()\n",
        "lesson.ipynb": notebook("%matplotlib inline\n!touch made\n" + imports, "x = 1", "class " + definition),
    }
    write(folder, files)
    before = tree(folder)
    given = [f"locked.py:Attention(24, 4, flavour={flavour!r})" for flavour in ("nialp", "toh")]
    shipped = ["torch.nn:Transformer", "torch.nn:Transformer(norm_first=True)"]
    targets = ["empty.py", "locked.py", *given, "locked.py:Attention(24,,)", "project", "lesson.ipynb", *shipped]
    done = attnspec(folder, "check", "--format", "json", *targets)
    assert done.returncode == 1 and tree(folder) == before
    return results(done)


def test_torchs_transformer_passes_with_its_final_norm(checked):
    result = checked["torch.nn:Transformer"]
    assert result["verdict"] == "pass"
    assert {"final-norm", "pre-norm"} & set(causes(result, "variant")) == {"final-norm"}


def test_torchs_transformer_with_norm_first_is_pre_norm(checked):
    result = checked["torch.nn:Transformer(norm_first=True)"]
    assert result["verdict"] == "pass" and "pre-norm" in causes(result, "variant"), result["components"]


def test_the_user_may_give_the_constructors_arguments(checked):
    assert checked["locked.py"]["verdict"] == "incomplete"
    assert ":Attention(...)" in checked["locked.py"]["components"][0]["reason"]
    assert checked["locked.py:Attention(24, 4, flavour='nialp')"]["verdict"] == "pass"
    assert faults(checked["locked.py:Attention(24, 4, flavour='toh')"], "cause", "line") == [("scale-wrong", 16)]
    assert "not Python" in checked["locked.py:Attention(24,,)"]["reason"]


def test_a_folder_finds_its_model_files(checked):
    assert faults(checked["project"], "cause", "file", "line") == [("scale-d-model", "project/layers/attention.py", 15)]


def test_a_notebooks_finding_cites_cell_and_line(checked):
    found = faults(checked["lesson.ipynb"], "cause", "file", "cell", "line")
    assert found == [("scale-d-model", "lesson.ipynb", 4, 10)]


def test_a_file_with_nothing_to_check_exits_2(user, checked):
    assert checked["empty.py"]["verdict"] == "incomplete"
    done = user("check", "nothing.py", files={"nothing.py": NOTHING})
    assert done.returncode == 2 and "no part of a Transformer" in done.stdout


def test_the_reference_passes_a_strict_check(user):
    done = user("check", "attnref", "--strict")
    assert done.returncode == 0 and "0 faults, 0 variants, 0 hazards, 0 not checked" in done.stdout, done.stdout


def test_a_bound_class_is_run_in_the_type_asked_for(user):
    long = GOOD.replace("scores.softmax(-1) @ v", "scores[..., :1024].softmax(-1) @ v[:, :, :1024]")
    files = {"good.py": GOOD, "long.py": long}
    done = user("check", "--format", "json", "--dtype", "bfloat16", *files, files=files)
    good, long = map(results(done).get, files)
    assert good["verdict"] == "pass" and any("bfloat16" in note for note in good["notes"])
    assert causes(long, "fault") == ["key-dropped"]


def test_a_device_that_is_not_there_is_no_pass(user):
    done = user("check", "good.py", "--device", "abacus", files={"good.py": GOOD})
    assert done.returncode == 2 and re.search("not checked: .*abacus", done.stdout)
    assert "clauses ran in float32 on abacus" not in done.stdout


@pytest.mark.parametrize(
    "case",
    [
        "attention/heads_globals:correct",
        "attention/separate:scale-d-model",
        "models/gpt:correct",
        "models/positions_halves:correct",
    ],
)
def test_bind_prints_an_adapter_with_the_same_verdict_and_findings(user, case):
    bound = user("bind", "model.py", files={"model.py": SOURCES[case]})
    assert (bound.returncode, bound.stderr) == (0, "")
    done = user("check", "--format", "json", "model.py", "adapter.py", files={"adapter.py": bound.stdout})
    direct, adapted = results(done).values()
    assert direct["verdict"] == ("pass" if case.endswith("correct") else "fail")
    for field in ("verdict", "findings", "clauses"):
        assert adapted[field] == direct[field]


def test_an_adapters_own_function_is_no_component(user):
    adapter = user("bind", "model.py", files={"model.py": GOOD}).stdout
    [result] = results(user("check", "--format", "json", "adapter.py", files={"adapter.py": adapter})).values()
    assert [component["name"] for component in result["components"]] == ["Attention"]


def test_bind_prints_the_adapter_that_is_shipped_for_a_target(user):
    done = user("bind", "torch.nn:Transformer")
    assert done.returncode == 0
    assert done.stdout == (ROOT / "spec/attnspec/adapters/torch_transformer.py").read_text("utf-8")


def test_bind_marks_what_it_could_not_work_out(user):
    done = user("bind", "locked.py", files={"locked.py": LOCKED})
    assert done.returncode == 2 and "attnspec.unchecked('Attention'" in done.stdout and "replace" in done.stderr


@pytest.mark.parametrize(
    ("command", "target", "words"),
    [
        ("bind", "absent.py", "no file"),
        ("bind", "nothing.py", "no part of a Transformer"),
        ("bind", "adapter.py", "already an adapter"),
        ("shapes", "nothing.py", "no attention"),
        ("shapes", "locked.py", ":Attention(...)"),
    ],
)
def test_a_target_with_nothing_to_print_is_an_error(user, command, target, words):
    adapter = "import attnspec\nlater = attnspec.unchecked('Attention', 'to do')\n"
    done = user(command, target, files={"nothing.py": NOTHING, "adapter.py": adapter, "locked.py": LOCKED})
    assert (done.returncode, done.stdout) == (2, "") and words in done.stderr


def rows(done):
    """Each stage's shape, and its place if it has one."""
    assert done.returncode == 0, done.stderr
    return {row[0]: row[2:] for line in done.stdout.splitlines() if len(row := re.split("  +", line.strip())) > 2}


@pytest.mark.parametrize("config", [None, *CONFIGS], ids=lambda path: getattr(path, "name", "default"))
def test_shapes_prints_the_tutorials_table(user, config):
    table = rows(user("shapes", *(["--config", config] if config else [])))
    assert table["input"] == table["concatenated"] == table["output"] == ["(2, 10, 512)"]
    assert (table["q split"], table["weights"]) == (["(2, 8, 10, 64)"], ["(2, 8, 10, 10)"])


@pytest.mark.parametrize(("widths", "d_k", "d_v"), [("", 128, 128), ("d_k = 64\nd_v = 32\n", 64, 32)])
def test_shapes_with_four_heads_remarks_when_they_do_not_fill_d_model(user, widths, d_k, d_v):
    done = user("shapes", "--config", "four.toml", files={"four.toml": f"[model]\nd_model = 512\nh = 4\n{widths}"})
    table = rows(done)
    assert (table["k split"], table["v split"]) == ([f"(2, 4, 10, {d_k})"], [f"(2, 4, 10, {d_v})"])
    assert (table["concatenated"], table["output"]) == ([f"(2, 10, {4 * d_v})"], ["(2, 10, 512)"])
    assert ("h·d_k = 256 is not d_model" in done.stdout) == bool(widths)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "sizes.toml"),
        ("[model\n", "line 1"),
        ("[model]\nd_model = 512\nh = 7\n", "7"),
        ('[api]\nbase_url = "http://127.0.0.1/v1"\nmodel_name = "m"\n', "no [model]"),
    ],
)
def test_shapes_names_what_is_wrong_with_a_config(user, text, words):
    done = user("shapes", "--config", "sizes.toml", files=text and {"sizes.toml": text})
    assert (done.returncode, done.stdout) == (2, "") and words in done.stderr


def test_shapes_of_a_users_file_has_its_lines(user):
    table = rows(user("shapes", "model.py", "--config", CONFIGS[0], files={"model.py": GOOD}))
    assert table["q split"] == ["(2, 8, 10, 64)", "model.py:14"]
    assert table["scores"] == ["(2, 8, 10, 10)", "model.py:15"]
    assert table["output"] == ["(2, 10, 512)", "model.py:16"]


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ((PROGRAMS / "models" / "tutorial.py").read_text("utf-8"), 0, " passed"),
        (BAD, 1, "model.py:15 scale-d-model"),
        ("", 2, "incomplete: nothing to check"),
    ],
    ids=["right", "wrong", "empty"],
)
def test_make_spec_judges_a_subject(tmp_path, source, status, words):
    write(tmp_path, {"my work/model.py": source})
    done = make_spec(tmp_path / "my work" / "model.py")
    assert "--snapshot-update" not in done.stdout
    assert done.returncode == status and words in done.stdout, done.stdout
    assert tree(tmp_path) == {"my work", "my work/model.py"}


def test_a_users_subject_may_not_update_the_snapshots(tmp_path):
    write(tmp_path, {"model.py": BAD})
    done = make_spec(tmp_path / "model.py", "--snapshot-update", "--collect-only")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "only the reference" in done.stderr
