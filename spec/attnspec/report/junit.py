"""JUnit XML: a test suite for each target, and a test case for each clause that applied."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from attnspec.report.outcomes import COMPLETE, outcome
from attnspec.report.run import Run
from attnspec.report.words import printable
from attnspec.result import Result

TAGS = {"failed": "failure", "incomplete": "error", "waived": "skipped", "skipped": "skipped"}
TOTALS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(run: Run) -> str:
    root = Element("testsuites", name="attnspec")
    root.extend([_suite(result) for result in run.results])
    if run.stale:
        suite = SubElement(root, "testsuite", name="waivers")
        for waiver in run.stale:
            case = SubElement(
                suite, "testcase", classname="waivers", name=printable(f"{waiver.cause} {waiver.component}")
            )
            SubElement(case, "skipped", message=printable(waiver.stale_note))
    for element in (root, *root):
        element.attrib |= {total: str(len(element.findall(f".//{tag}"))) for total, tag in TOTALS.items()}
    del root.attrib["skipped"]  # the schema allows it on a suite alone
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(result: Result) -> Element:
    target = printable(result.target)
    suite = Element("testsuite", name=target)
    for name in dict.fromkeys([*result.clauses, *(finding.clause for finding in result.findings), COMPLETE]):
        case, found = SubElement(suite, "testcase", classname=target, name=name), outcome(result, name)
        if found.status in TAGS:
            SubElement(case, TAGS[found.status], message=found.headline).text = found.details
        elif found.details:
            SubElement(case, "system-out").text = found.details
    return suite
