"""Runs one of CPython's test modules: run_module.py MODULE FIRST [LEFT_OUT]...

It starts at test number FIRST, and writes these lines to standard error, so that whatever else appears
there falls within the test that caused it:

    @@ begin NAME
    @@ end OUTCOME
    @@ finished
"""

import importlib
import os
import subprocess
import sys
import unittest
from test import support

RUNNER = os.getpid()
# Tests redirect and close descriptors, and some expect the low ones to be free.
LOG = os.dup2(2, 200, inheritable=False)


def log(text, write=os.write, getpid=os.getpid):
    if getpid() == RUNNER:
        write(LOG, f"\n{text}\n".encode(errors="backslashreplace"))


def pass_on_stop_lines():
    """A child interpreter's stop line would otherwise be seen only by the test that captured it."""
    communicate = subprocess.Popen.communicate

    def watch(self, *arguments, **options):
        outputs = communicate(self, *arguments, **options)
        for output in outputs:
            text = output.decode("latin-1") if isinstance(output, bytes) else output
            if isinstance(text, str) and "tacit: " in text:
                log(text[text.index("tacit: "):])
        return outputs

    subprocess.Popen.communicate = watch


class Result(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.outcomes = set()

    def note(self, outcome, test=None, error=None):
        self.outcomes.add(outcome)
        if error:
            log(self._exc_info_to_string(error, test))

    def addSuccess(self, test):
        self.note("ok")

    def addSkip(self, test, reason):
        self.note("skip")
        log(reason)

    def addFailure(self, test, error):
        self.note("fail", test, error)

    def addError(self, test, error):
        self.note("error", test, error)

    def addSubTest(self, test, subtest, error):
        if error:
            self.note("fail" if issubclass(error[0], test.failureException) else "error", test, error)

    def addExpectedFailure(self, test, error):
        self.note("expected-failure")

    def addUnexpectedSuccess(self, test):
        self.note("unexpected-success")


class LoggedSuite(unittest.TestSuite):
    """Logs around each step of the run, so that setting up a class counts towards its first test."""

    def __iter__(self):
        for test in super().__iter__():
            log(f"@@ begin {test.id()}")
            yield test
            log(f"@@ end {'+'.join(sorted(result.outcomes)) or 'not-run'}")
            result.outcomes.clear()


def flatten(suite):
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from flatten(test)
        else:
            yield test


module, first, *left_out = sys.argv[1:]
del sys.argv[1:]
# No network, and nothing else that is costly.
support.use_resources = []
support.verbose = 0
pass_on_stop_lines()
loader = unittest.TestLoader()
tests = list(flatten(loader.loadTestsFromModule(importlib.import_module(f"test.{module}"))))
if loader.errors:
    sys.exit("\n".join(loader.errors))
suite = LoggedSuite([test for test in tests if not set(left_out) & set(test.id().split("."))][int(first):])
del tests
result = Result()
suite.run(result)
log("@@ finished")
