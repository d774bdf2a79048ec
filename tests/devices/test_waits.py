"""Each wait is needed, and the tests would notice its loss."""

import contextlib
import io
import re
import unittest
from pathlib import Path

import test_overlap
import test_resuming
import test_saving
import waypost
from device_case import DeviceCase, needs_simulation


def _tests_of_timing():
    loader, suites = unittest.defaultTestLoader, []
    for module in (test_overlap, test_resuming, test_saving):
        suites += loader.loadTestsFromModule(module)
    tests = [test for suite in suites for test in suite]
    return [
        each for each in tests if hasattr(getattr(each, each._testMethodName), "is_about_timing")
    ]


def _passes():
    result = unittest.TestResult()
    result.failfast = True
    with contextlib.redirect_stderr(io.StringIO()):
        unittest.TestSuite(_tests_of_timing()).run(result)
    return result.wasSuccessful()


def _waits_in_source():
    """The lines that wait. `wait_for` and `hold_training` count where they are called."""
    call = re.compile(r"(?<!def )\b(wait_for|hold_training|make_wait)\(")
    relay = "self._training_streams[device], event"
    return {
        f"{path.stem}:{number}"
        for path in (Path(waypost.__file__).parent / "_devices").glob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if call.search(line) and relay not in line
    }


@needs_simulation
class Waits(DeviceCase):
    def test_dropping_any_one_wait_breaks_a_test(self):
        seen = self.simulate()
        self.assertTrue(_passes())
        self.assertEqual(seen.waits, _waits_in_source())
        for wait in sorted(seen.waits):
            with self.subTest(wait):
                self.simulate(dropped_wait=wait)
                self.assertFalse(_passes())
