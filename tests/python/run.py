"""Tests the Python package in this checkout, with partita and mpirun on PATH.

usage: ./dev peers python3 tests/python/run.py [PART_OF_A_NAME ...]
"""

import sys
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent


def main():
    sys.path.insert(0, str(HERE.parents[1] / "python"))
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{part}*" for part in sys.argv[1:]] or None
    suite = loader.discover(str(HERE), "*_test.py")
    result = unittest.TextTestRunner(sys.stdout, verbosity=2, buffer=True).run(suite)
    # A test counts once, however many of its subtests fail.
    problems = result.failures + result.errors
    failed = len({getattr(test, "test_case", test).id() for test, _ in problems})
    print(f"{max(result.testsRun - failed, 0)} passed, {failed} failed")
    return 0 if result.wasSuccessful() and result.testsRun else 1


if __name__ == "__main__":
    sys.exit(main())
