import hypothesis
import pytest

from opreg import workspace

hypothesis.settings.register_profile(
    "opreg",
    max_examples=20,
    deadline=None,
    derandomize=True,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("opreg")


@pytest.fixture(autouse=True)
def empty_default_workspace():
    workspace.SwitchWorkspace("default")
    workspace.ResetWorkspace(".")
