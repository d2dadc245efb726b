"""`attnspec vectors`, used as a program in another language would use it."""

import hashlib
import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from attnspec.cli import main
from attnspec.porting.cases import LATER
from attnspec.porting.vectors.export import DECIMALS, exported
from ports import edited


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "new" / "vectors"
    assert main(["vectors", "export", str(folder)]) == 0
    return folder


def strict(path):
    return json.loads(path.read_bytes().decode("ascii"), parse_constant=pytest.fail)


@pytest.fixture
def results(folder):
    return {vector["id"]: vector["expected"]["data"] for vector in strict(folder / "vectors.json")["vectors"]}


@pytest.fixture
def verify(folder, tmp_path, capfd):
    def verify(results, *flags, folder=folder):
        content = results if isinstance(results, bytes) else json.dumps({"version": 1, "results": results}).encode()
        (tmp_path / "results.json").write_bytes(content)
        capfd.readouterr()
        status = main(["vectors", "verify", str(folder), str(tmp_path / "results.json"), "--format", "json", *flags])
        (target,) = json.loads(capfd.readouterr().out)["targets"]
        return status, [finding["cause"] for finding in target["findings"]], json.dumps(target)

    return verify


def test_the_export_obeys_its_schemas(folder, results):
    jsonschema.validate(strict(folder / "vectors.json"), strict(folder / "vectors.schema.json"))
    jsonschema.validate({"version": 1, "results": results}, strict(folder / "results.schema.json"))
    assert strict(folder / "gateway.json")["cases"]
    broken = strict(folder / "vectors.json")
    broken["vectors"][0]["inputs"]["q"]["data"][0] = "0"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(broken, strict(folder / "vectors.schema.json"))


def test_the_numbers_behind_each_id_never_change(folder):
    """Stored results depend on them. Cases that are added get a hash of their own."""

    def digest(later):
        vectors = (each for each in strict(folder / "vectors.json")["vectors"] if (each["function"] in LATER) == later)
        numbers = json.dumps(sorted((vector["id"], vector["inputs"], vector["expected"]) for vector in vectors))
        return hashlib.sha256(numbers.encode()).hexdigest()[:16]

    assert digest(later=False) == "b11616e69bfafc4f"
    assert digest(later=True) == "7f00f181bef6b3f0"


def test_the_vectors_and_results_of_the_first_release_still_verify(verify, tmp_path):
    """The archive has that release's export, and the results of its NumPy example. Never write it again."""
    with zipfile.ZipFile(Path(__file__).parent / "stored" / "vectors-0.1.0.zip") as archive:
        archive.extractall(tmp_path / "stored")
    results = (tmp_path / "stored" / "results.json").read_bytes()
    assert verify(results, "--strict", folder=tmp_path / "stored")[:2] == (0, [])
    status, _, report = verify(results, "--strict")
    assert status == 0 and "no results for these parts of later models: rotary, " in report
    assert verify(results, "--only", "attention,rotary")[0] == 2


def test_no_expected_number_could_round_otherwise_on_another_machine():
    for case in exported():
        expected = case.predict()
        inexact = expected[expected * 2**30 % 1 != 0]  # the rest involve no rounding on any machine
        assert (np.abs(inexact * 10**DECIMALS % 1 - 0.5) > 1e-12 * 10**DECIMALS).all(), case.id


def test_a_vector_lists_the_causes_that_it_exposes(folder):
    exposes = {vector["id"]: vector["exposes"] for vector in strict(folder / "vectors.json")["vectors"]}
    assert "scale-d-model" in exposes["attention/plain"]
    assert "mask-ignored" in set(exposes["attention/padding"]) - set(exposes["attention/plain"])
    assert "softmax-unstable" in exposes["attention/large-scores"]


def test_exporting_again_gives_the_same_bytes_and_spares_other_files(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "again")
    (tmp_path / "again" / "notes.txt").write_text("mine")
    assert main(["vectors", "export", str(tmp_path / "again")]) == 0
    assert all(path.read_bytes() == (tmp_path / "again" / path.name).read_bytes() for path in folder.iterdir())
    assert (tmp_path / "again" / "notes.txt").read_text() == "mine"


def test_an_export_never_replaces_a_file_of_the_users(tmp_path, capfd):
    (tmp_path / "gateway.json").write_text("{}")
    assert main(["vectors", "export", str(tmp_path)]) == 2
    assert main(["vectors", "export", str(tmp_path / "gateway.json")]) == 2
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("gateway.json", "{}")]
    assert "is not from an export" in capfd.readouterr().err


def test_the_expected_outputs_pass_flat_or_nested(verify, results):
    assert verify(results, "--strict")[:2] == (0, [])
    nested = {case.id: case.predict().tolist() for case in exported()}
    assert verify({**nested, "causal_mask/2": [[True, False], [True, True]]}, "--strict")[:2] == (0, [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_saved_by_windows_pass(verify, results, encoding):
    text = json.dumps({"version": 1, "results": results}, indent=1).replace("\n", "\r\n")
    assert verify(text.encode(encoding))[0] == 0


@pytest.mark.parametrize(
    "name", ["attention/cross", "attention/wide-values", "attention/large-scores", "causal_mask/2"]
)
@pytest.mark.parametrize(
    "spoil",
    [
        *(lambda data, last=last: [*data[:-1], last] for last in (None, np.nan, np.inf, "1", [1], {}, 10**400, 7)),
        *(lambda data, whole=whole: whole for whole in (None, [], {}, "ok", True, 1)),
        lambda data: data[:-1],
        lambda data: [*data, 0],
    ],
)
def test_one_spoilt_result_never_passes(verify, results, name, spoil):
    assert verify({**results, name: spoil(results[name])}, "--only", name.partition("/")[0])[0] in (1, 2)


def test_no_result_may_be_left_out(verify, results):
    for name in results:
        status, found, report = verify({other: data for other, data in results.items() if other != name})
        assert (status, found) == (2, [])
        assert f"{name} is missing" in report


def test_a_function_without_results_passes_only_when_left_out_by_name(verify, results):
    some = {name: data for name, data in results.items() if name.startswith("attention/")}
    assert verify(some)[0] == verify(some, "--only", "attention,positions")[0] == verify({})[0] == 2
    assert verify(some, "--only", "attention")[0] == 0


def test_an_error_is_not_a_wrong_answer_and_passes_only_where_optional(verify, results):
    assert verify({**results, "attention/cross": {"error": "no"}})[:2] == (2, [])
    assert verify({**results, "attention/wide-values": {"error": "no"}})[:2] == (0, [])


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "not valid JSON"),
        (b"\xff\x00\x80", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "should have the form"),
        (b'{"results": {}}', "should have the form"),
        (b'{"version": 2, "results": {}}', "not of version 1"),
        (b'{"version": 1, "results": {"attention/plane": []}}', "attention/plane"),
        (b'{"version": 1, "results": {"causal_mask/1": [0], "causal_mask/1": [1]}}', "appears 2 times"),
    ],
    ids=range(8),
)
def test_a_malformed_file_is_explained(verify, content, says):
    status, _, report = verify(content)
    assert status == 2
    assert says in report


def test_a_folder_that_is_missing_or_altered_never_passes(verify, results, folder, tmp_path):
    assert verify(results, folder=tmp_path)[0] == 2
    document = strict(folder / "vectors.json")
    first, *rest = document["vectors"]
    for vectors, kept in (([], {}), (rest, {v["id"] for v in rest}), ([{**first, "inputs": {}}, *rest], results)):
        (tmp_path / "vectors.json").write_text(json.dumps({**document, "vectors": vectors}))
        assert verify({name: results[name] for name in kept}, folder=tmp_path)[0] == 2


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
@pytest.mark.parametrize(
    ("edits", "status", "found"),
    [
        ([], 0, []),
        ([("sqrt(dk)", "sqrt(h * dk)")], 1, ["scale-d-model"]),
        ([("-Infinity", "-1e-9")], 1, ["mask-fill-near-zero"]),
        ([("j < Lk;", "j < Lk - 1;")], 1, ["key-dropped"]),
        ([("* dv + c]", "* dk + c]")], 1, ["dk-dv-confused"]),
        ([("score - top", "score")], 2, ["softmax-unstable"]),
    ],
)
def test_the_javascript_example(verify, folder, tmp_path, edits, status, found):
    run = subprocess.run(["node", edited("attention.js", tmp_path, *edits), folder], capture_output=True, check=True)
    assert verify(run.stdout, "--only", "attention")[:2] == (status, found)
