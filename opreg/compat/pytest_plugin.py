"""`pytest --caffe2` runs a test suite with `caffe2.*` pointing at opreg."""

import pytest

from opreg.compat import install


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--caffe2", action="store_true", help="make `import caffe2` give opreg")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.caffe2:
        install()
