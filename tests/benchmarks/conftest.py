import os

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs a benchmark's whole command at a small size")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("PRISM_SLOW_TESTS"):
        pytest.skip("slow: run by `make test-benchmarks`, and not by `make test`")
