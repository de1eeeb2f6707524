import pytest


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=2, help="how many seeds each hard case runs on")


@pytest.fixture
def seeds(request):
    return range(request.config.getoption("--seeds"))
