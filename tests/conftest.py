import os
import random
import signal

import hypothesis
import numpy as np
import pytest
from hypothesis.internal.conjecture import providers

import opreg
from opreg import workspace

hypothesis.settings.register_profile(
    "opreg",
    max_examples=20,
    deadline=None,
    derandomize=True,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("opreg")
# Hypothesis also draws the constants of whatever source has been imported, which would make one
# test's cases depend on the tests that ran before it.
providers._get_local_constants = lambda: providers._local_constants
# A background job ignores Ctrl-C, and so would its children.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def same_start(request, monkeypatch):
    """Empty the default workspace, and make random numbers follow the test and OPREG_SEED."""
    seeds = random.Random(f"{request.node.nodeid} {os.environ.get('OPREG_SEED', 0)}")
    create = opreg.Workspace.__init__

    def create_seeded(self, blobs=None, *, seed=None):
        create(self, blobs, seed=seeds.getrandbits(63) if seed is None else seed)

    monkeypatch.setattr(opreg.Workspace, "__init__", create_seeded)
    if hasattr(request.module, "rng"):
        request.module.rng = np.random.default_rng(seeds.getrandbits(63))
    np.random.seed(seeds.getrandbits(32))
    workspace.SwitchWorkspace("default")
    workspace.ResetWorkspace(".")


@pytest.fixture(params=opreg.instruction_sets())
def instruction_set(request):
    """Run the test once for each instruction set that this CPU has."""
    before = opreg.get_instruction_set()
    opreg.set_instruction_set(request.param)
    yield request.param
    opreg.set_instruction_set(before)


@pytest.fixture
def threads():
    """Give the test `set_num_threads`, and put the number back afterwards."""
    before = opreg.get_num_threads()
    yield opreg.set_num_threads
    opreg.set_num_threads(before)


@pytest.fixture
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
