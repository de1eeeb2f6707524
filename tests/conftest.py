import os

import pytest

# By default the first process takes three quarters of a GPU's memory, and the tests start several.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=2, help="how many seeds each hard case runs on")


@pytest.fixture
def seeds(request):
    return range(request.config.getoption("--seeds"))
