"""ONNX's own test suite, run on the backend."""

import fnmatch
import functools
import warnings

import numpy as np
import pytest
from paths import ROOT

import opreg

onnx = pytest.importorskip("onnx", minversion="1.24")  # The lists below are that release's.

from onnx.backend.test import BackendTest  # noqa: E402
from onnx.backend.test.loader import load_model_tests  # noqa: E402

from opreg.onnx import backend  # noqa: E402
from opreg.onnx.importer.coverage import coverage_table  # noqa: E402

# Each test that a pattern matches must fail, and in the way that its table says.

REFUSED = {
    "there are no 8-bit floats, nor types of fewer bits": (
        "*[fF][lL][oO][aA][tT][468][eE]* *[iI][nN][tT][24] *[iI][nN][tT][24]_* *e4m3* *e5m2*"
    ),
    "a model's inputs and outputs cannot be sequences": (
        "*_seq loop16_seq_none identity_sequence sequence_insert* sequence_map* split_to_seq*"
    ),
    "there are no optional values": (
        "identity_opt if_opt optional_get_element_optional_* optional_get_element_sequence "
        "optional_has_element_tensor_input optional_has_element_optional_input "
        "optional_has_element_empty_optional_input"
    ),
    "operators of other domains need a function body": (
        "ai_onnx_ml_* adagrad* adam* *momentum momentum_multiple gradient_of_*"
    ),
    "there are no operators on text": (
        "regex_full_match_* string_concat* string_split_* strnorm* tfidfvectorizer_*"
    ),
    "there are no image codecs": "image_decoder_*",
    "there are no decoders for GGUF's formats": "dequantizepacked_*",
    "RoIAlign only averages": "roialign_mode_max",
}
DIFFERENT = {
    "it expects NumPy's random numbers": (
        "bernoulli* training_dropout training_dropout_mask training_dropout_default*"
    ),
    "it expects digits that the expanded graph loses, as its sum rounds to 1 before its Log": (
        "logsoftmax_small_*_float[36]?_*_expanded logsoftmax_small_*_float[36]?_*_expanded_ver18"
    ),
    "it expects float32's rounding error, 1.9e-7, where the result is 0": "dft_inverse*",
    "2 of 192 values are two steps of float16 away": "attention_4d_causal_fp16_expanded",
    "it counts the part of a last window that is beyond the padding, which PyTorch does not": (
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    ),
}


class NeverSkipping(backend.Backend):
    """The suite would skip a model that is not compatible."""

    is_compatible = None


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Making the cases divides by zero on purpose.
    SUITES = BackendTest(NeverSkipping, __name__).test_cases.values()
    NODE_CASES = load_model_tests(kind="node")
TESTS = {
    name.removeprefix("test_").removesuffix("_cpu"): suite(name)
    for suite in SUITES
    for name in vars(suite)
    if name.endswith("_cpu")
}
FAILURES = {
    name: (error, reason)
    for table, error in ((DIFFERENT, AssertionError), (REFUSED, opreg.Error))
    for reason, patterns in table.items()
    for pattern in patterns.split()
    for name in fnmatch.filter(TESTS, pattern)
}
PASSING = [case for case in NODE_CASES if case.name.removeprefix("test_") not in FAILURES]


def array_of(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


@pytest.fixture(scope="module", autouse=True)
def _folder_and_seed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNX_MODELS", str(tmp_path_factory.mktemp("onnx")))
        # Unseeded, each Bernoulli case would match NumPy's ten draws once in 160 runs.
        seeded = functools.partial(opreg.Workspace, seed=0)
        patch.setattr("opreg.inference.sessions.Workspace", seeded)
        yield


@pytest.mark.parametrize("name", TESTS)
def test_suite(name):
    if name not in FAILURES:
        return TESTS[name].debug()
    # As strict as an xfail mark, without the time that it takes to format each traceback.
    error, reason = FAILURES[name]
    with pytest.raises(error):
        TESTS[name].debug()
    pytest.xfail(reason)


@pytest.mark.parametrize("case", PASSING[::7], ids=lambda case: case.name)
def test_with_constant_operands(case):
    """The suite feeds axes, shapes and the like. Real models hold them, which lowers otherwise."""
    model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    for declared, value in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array_of(value), declared.name))
    del model.graph.input[1:]
    results = backend.run_model(model, list(map(array_of, inputs[:1])))
    BackendTest.assert_similar_outputs(list(map(array_of, outputs)), results, case.rtol, case.atol)


def test_every_pattern_matches():
    patterns = " ".join([*REFUSED.values(), *DIFFERENT.values()]).split()
    assert [each for each in patterns if not fnmatch.filter(TESTS, each)] == []


def is_counted(model):
    plain = {*range(1, 14)} - {onnx.TensorProto.STRING}
    values = [*model.graph.input, *model.graph.output]
    return all(not node.domain for node in model.graph.node) and all(
        value.type.tensor_type.elem_type in plain for value in values
    )


def test_the_manual_is_current():
    page = (ROOT / "docs/onnx.md").read_text()
    counted = {case.name.removeprefix("test_") for case in NODE_CASES if is_counted(case.model)}
    assert f"passes {len(counted - FAILURES.keys()):,} of the {len(counted):,}" in page
    is_current = (ROOT / "docs/reference/onnx-operators.md").read_text() == coverage_table()
    assert is_current, "run `make generated`"
