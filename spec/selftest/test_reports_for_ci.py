"""What CI services demand of the JUnit and GitHub reports."""

from xml.etree import ElementTree

import pytest

from attnspec.report import Run, render
from attnspec.settings import Waiver
from records import finding, result

# The part of junit-10.xsd, the schema of Jenkins's xUnit plugin, that a report may use.
# For each element: its required attributes, its optional ones, and its children.
JUNIT = {
    "testsuites": ("", "name time tests failures errors", "testsuite"),
    "testsuite": ("name tests failures errors", "skipped time timestamp", "testcase system-out"),
    "testcase": ("name", "classname time", "failure error skipped system-out"),
    "failure": ("", "type message", ""),
    "error": ("", "type message", ""),
    "skipped": ("", "type message", ""),
    "system-out": ("", "", ""),
}
STALE = [Waiver("norm-shared", "Gone", "old weights")]
MIXED = Run(
    [
        result(finding(), finding("pre-norm", clause="demo.variant"), finding(clause="demo.waived", waived="old")),
        result(finding(clause="demo.waived", waived="old"), target="second.py", reason="it stopped"),
    ],
    STALE,
)


def test_junit_follows_the_schema():
    root = ElementTree.fromstring(render(MIXED, "junit"))
    assert {element.tag for element in root.iter()} == set(JUNIT)
    for element in root.iter():
        required, optional, children = (set(names.split()) for names in JUNIT[element.tag])
        assert required <= set(element.attrib) <= required | optional, element.tag
        assert {child.tag for child in element} <= children, element.tag


def test_each_junit_suite_counts_its_own_cases():
    root = ElementTree.fromstring(render(MIXED, "junit"))
    assert [suite.attrib for suite in root] == [
        {"name": "model.py", "tests": "5", "failures": "1", "errors": "0", "skipped": "1"},
        {"name": "second.py", "tests": "3", "failures": "0", "errors": "1", "skipped": "1"},
        {"name": "waivers", "tests": "1", "failures": "0", "errors": "0", "skipped": "1"},
    ]


def titles(run):
    commands = [line for line in render(run, "github").splitlines() if line.startswith("::")]
    return [line.split("::")[1].partition("title=")[2].removesuffix(" [demo.rule]") for line in commands]


@pytest.mark.parametrize("strict", [False, True])
def test_the_faults_of_every_target_come_before_all_other_annotations(strict):
    results = [result(finding("pre-norm"), finding("empty-row-nan"), strict=strict)]
    results += [result(target=f"{number}.py", reason="it stopped") for number in range(10)]
    results += [result(finding(cause), strict=strict) for cause in ("scale-d-model", "mask-ignored")]
    assert titles(Run(results, STALE)) == [
        "fault scale-d-model",
        "fault mask-ignored",
        *(f"not checked in {number}.py" for number in range(10)),
        "hazard empty-row-nan",
        "variant pre-norm",
        "stale waiver",
    ]
