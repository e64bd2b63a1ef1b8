"""The pytest plugin of `make test-quick`.

It runs one case of each file's first tests, and skips a test or a file that needs a package which is missing.
In the whole suite, that is a failure.
"""

from collections import defaultdict

import pytest

TESTS_PER_FILE = 4
_OUR_PACKAGES = ("torch_lm_", "support", "benchmarks")


@pytest.hookimpl(trylast=True)  # After -m and -k.
def pytest_collection_modifyitems(config, items):
    first_cases = defaultdict(dict)
    for item in items:
        first_cases[item.path].setdefault(item.location[1], item)  # By line, since fixtures reorder tests.
    quick = {cases[line] for cases in first_cases.values() for line in sorted(cases)[:TESTS_PER_FILE]}
    config.hook.pytest_deselected(items=[item for item in items if item not in quick])
    items[:] = [item for item in items if item in quick]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed:
        _skip_if_package_is_missing(collector, report, report.call.excinfo.value)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.excinfo:
        _skip_if_package_is_missing(item, report, call.excinfo.value)
    return report


def _skip_if_package_is_missing(node, report, error):
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    if error and error.name and not error.name.startswith(_OUR_PACKAGES):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {error.name}")
