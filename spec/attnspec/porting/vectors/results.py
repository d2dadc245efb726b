"""Read another program's results, as the parts that the function clauses judge."""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from attnspec.callables import Failure
from attnspec.porting.arrays import Answer
from attnspec.porting.cases import LATER, Case, cases_of
from attnspec.porting.function import Function
from attnspec.porting.vectors import VERSION, VectorError
from attnspec.porting.vectors.export import exported, plain
from attnspec.result import Component
from attnspec.subject import Place, Subject

LIMIT = 32 * 2**20  # bytes; a full set of results is under 200 KB


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears {count} times")
    return dict(pairs)


def _read(path: Path, field: str, kind: type) -> Any:
    try:
        with path.open("rb") as file:
            if len(content := file.read(LIMIT + 1)) > LIMIT:
                raise VectorError(f"{path} is larger than {LIMIT // 2**20} MB, so it does not hold {field}")
        document = json.loads(content, object_pairs_hook=_unique, parse_int=float)
    except OSError as error:
        raise VectorError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise VectorError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict) or not isinstance(document.get(field), kind) or "version" not in document:
        inside = "{...}" if kind is dict else "[...]"
        raise VectorError(f'{path} should have the form {{"version": {VERSION}, "{field}": {inside}}}')
    if document["version"] != VERSION:
        raise VectorError(f"{path} is not of version {VERSION}, the only one that this attnspec reads")
    return document[field]


def _vector_ids(folder: Path) -> set[str]:
    """The results are judged against the cases here, so the exported ones must be the same."""
    path, known = folder / "vectors.json", {case.id: case for case in exported()}
    vectors = _read(path, "vectors", list)
    for vector in vectors:
        case = known.get(str(vector.get("id"))) if isinstance(vector, dict) else None
        if case is None or vector.get("inputs") != plain(case.inputs):
            raise VectorError(f"{path} has been changed, or is from a later attnspec: export it again")
    return {vector["id"] for vector in vectors}


def _answer(case: Case, result: Any, place: Place) -> Answer:
    if isinstance(result, dict) and isinstance(result.get("error"), str):
        return Failure(f"reports the error {result['error']!r}", place)
    shape = case.predict().shape
    try:
        cells = np.array(result, dtype=object)
    except ValueError:  # nested too deeply
        cells = np.array(None)
    if not isinstance(result, list) or cells.shape not in (shape, (np.prod(shape),)):
        raise VectorError(f"should be a list of {np.prod(shape)} numbers, flat or of shape {[*shape]}")
    allowed = (float, type(None), bool) if case.function == "causal_mask" else (float, type(None))
    if not all(isinstance(cell, allowed) for cell in cells.flat):
        raise VectorError("should hold only numbers")
    return cells.astype(np.float64).reshape(shape)  # null, which is how most writers spell NaN, becomes NaN


@dataclass
class Results:
    subject: Subject
    not_finite: list[str]  # ids


def _answers(
    cases: list[Case], results: dict[str, Any], ids: Collection[str], place: Place
) -> tuple[dict[Case, Answer], list[str]]:
    """The answer to each case whose result can be read, and a sentence on each of the others."""
    answers: dict[Case, Answer] = {}
    problems = []
    for case in cases:
        try:
            if case.id not in results:
                raise VectorError("is missing" if case.id in ids else "is missing, as is its vector: export again")
            answer = _answer(case, results[case.id], place)
            if isinstance(answer, Failure) and not case.optional:
                raise VectorError(answer.text)
            answers[case] = answer
        except VectorError as error:
            problems.append(f"the result for {case.id} {error}")
    return answers, problems


def _is_not_finite(answer: Answer) -> bool:
    return not isinstance(answer, Failure) and not np.isfinite(answer).all()


def read_results(folder: Path, path: Path, only: Collection[str] = ()) -> Results:
    """Each of the paper's functions must have all its results, unless `only` names the functions to verify."""
    ids, results = _vector_ids(folder), _read(path, "results", dict)
    if strangers := sorted(results.keys() - ids):
        raise VectorError(f"{path} has a result for {strangers[0]!r}, which is not in {folder / 'vectors.json'}")
    read, port, left_out = Results(Subject(), []), list[Function](), []
    for name in dict.fromkeys(only or (case.function for case in exported() if case.id in ids)):
        cases, place = [case for case in cases_of(name) if case.clause], Place(name)
        if name in LATER and not only and all(_is_declined(results, case) for case in cases):
            left_out.append(name)
            continue
        if not any(case.id in results for case in cases):
            reason = "there are no results for it: add them, or name the functions to verify with --only"
            read.subject.components.append(Component(name, "function", False, reason))
            continue
        answers, problems = _answers(cases, results, ids, place)
        read.not_finite += [case.id for case, answer in answers.items() if _is_not_finite(answer)]
        read.subject.components.append(Component(name, "function", not problems, "; ".join(problems) or None))
        port.append(Function(place, name, answers.copy, beside=port))
        read.subject.parts.append(("function", port[-1]))
    if left_out:
        read.subject.notes.append(f"There are no results for these parts of later models: {', '.join(left_out)}.")
    return read


def _is_declined(results: dict[str, Any], case: Case) -> bool:
    return case.id not in results or (isinstance(results[case.id], dict) and "error" in results[case.id])
