"""Chainer's way of writing cases, on unittest and pytest classes."""

import numpy as np
import pytest

import opreg
from opreg import ops, testing

X = np.array([0.5, -1.0, 2.0])
opreg.register_operator("TestBadSine", gradient=lambda x, y, dy: dy)(lambda x: np.sin(x))


@testing.inject_backend_tests()
@testing.parameterize(
    *testing.product({"shape": [(), (3, 2)], "dtype": [np.float16, np.float32, np.float64]})
)
@testing.fix_random()
class TestTanhOfProduct(testing.FunctionTestCase):
    def generate_inputs(self):
        return [np.asarray(np.random.uniform(-1, 1, self.shape), self.dtype) for _ in range(2)]

    def forward(self, inputs, device):
        return (ops.Tanh(ops.Mul(*inputs)),)

    def forward_expected(self, inputs):
        return (np.tanh(inputs[0] * inputs[1]),)


@testing.parameterize({"op": "Exp", "reference": lambda x: np.exp(x)})
@testing.parameterize({"scale": 1}, {"scale": 2})
@testing.inject_backend_tests(["test_values"], [{"threads": 1}, {"threads": 2}])
class TestPlainClass:
    def test_values(self, backend_config, tmp_path):
        assert opreg.get_num_threads() == backend_config.threads
        testing.assert_allclose(
            getattr(ops, self.op)(self.scale * X), self.reference(self.scale * X)
        )


def test_the_decorators_made_every_combination():
    def count(prefix):
        classes = [cls for name, cls in globals().items() if name.startswith(prefix)]
        return sum(
            name.startswith("test") and bool(getattr(cls, name))
            for cls in classes
            for name in dir(cls)
        )

    assert count("TestTanhOfProduct") == 6 * 3 * (len(opreg.instruction_sets()) + 1)
    assert count("TestPlainClass") == 4


def test_products():
    assert testing.product({"a": [1, 2], "b,c": [(3, 4)]}) == [
        {"a": a, "b": 3, "c": 4} for a in (1, 2)
    ]
    assert testing.product_dict([{"a": 1}], [{"b": 2}, {"b": 3}]) == [
        {"a": 1, "b": b} for b in (2, 3)
    ]


def test_fix_random_repeats_and_restores():
    draw = testing.fix_random()(lambda: np.random.rand())
    assert draw() == draw()
    assert (draw(), np.random.rand()) != (draw(), np.random.rand())


def test_retry():
    tries = []

    def flaky():
        tries.append(1)
        assert len(tries) % 3 == 0

    testing.retry(3)(flaky)()
    with pytest.raises(AssertionError):
        testing.retry(2)(flaky)()


def test_numerical_grad():
    x = X.copy()
    (gradient,) = testing.numerical_grad(lambda: (x**2,), [x], [np.full(3, 3.0)])
    testing.assert_allclose(gradient, 6 * X)
    assert np.array_equal(x, X)


def test_wrong_gradients_fail():
    testing.check_backward(ops.Sin, X, np.ones(3))
    testing.check_double_backward(ops.Sin, X, np.ones(3), np.ones(3))
    with pytest.raises(AssertionError, match="gradient of input 0"):
        testing.check_backward(ops.TestBadSine, X, None)
    testing.check_backward(lambda a, b: ops.TestBadSine(a) + b, [X, X], no_grads=[True, False])


def test_options_and_hooks_belong_to_one_test():
    calls = []

    class Wrong(testing.FunctionTestCase):
        def before_test(self, test_name):
            calls.append(test_name)

        def generate_inputs(self):
            return (X,)

        def forward(self, inputs):
            return (ops.Sin(*inputs),)

        def forward_expected(self, inputs):
            return (np.sin(*inputs) + 0.01,)

    loose = Wrong("test_forward")
    loose.check_forward_options.update(atol=0.1)
    loose.test_forward()
    with pytest.raises(AssertionError, match="output 0"):
        Wrong("test_forward").test_forward()
    assert calls == ["test_forward"] * 2


def test_second_order_seeds_line_up_with_all_inputs():
    def function(ids, table):
        return ops.Sin(ops.Mul(table, ops.Cast(ids, to="double")))

    testing.check_double_backward(function, [np.int32([2]), X], np.ones(3), [np.zeros(1), X])
