"""Second-order gradients of the losses. The first-order ones are declared with the operators."""

from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.table import Gradients, Op, Outputs, decomposition, gradient

LEAST_PROBABILITY = 1e-20
LEAST_SQUARED_NORM = 1e-12


def _times_rows(g: Builder, x: Value, factors: Value) -> Value:
    """Multiply each row by its factor, whatever the rank of `x`."""
    return g.DotProductGradient(x, x, factors)


@gradient("AveragedLossGradient")
def averaged_loss_gradient(g: Builder, op: Op) -> Gradients:
    return [None, g.ResizeLike(g.AveragedLoss(op.grad()), op.inputs[1])]


@decomposition(
    "SigmoidCrossEntropyWithLogitsGradient", "WeightedSigmoidCrossEntropyWithLogitsGradient"
)
def sigmoid_cross_entropy_gradient(g: Builder, op: Op) -> Outputs:
    dloss, logits, targets, *weights = op.inputs
    p = g.Sigmoid(logits)
    if weights:
        slope = (p - targets) * weights[0]
    elif op.arg("log_D_trick"):
        slope = (1 - 2 * targets) * (1 - p)
    elif op.arg("unjoined_lr_loss"):
        slope = (1 - targets) * p - targets
    else:
        slope = p - targets
    # The leading dimension gives 0-d logits a last one to take the mean over.
    spread = g.ReduceBackMeanGradient(g.FlattenToVec(dloss), g.ExpandDims(logits, dims=[0]))
    return [slope * g.ResizeLike(spread, logits)]


@gradient("CrossEntropyGradient", "LabelCrossEntropyGradient")
def cross_entropy_gradient(g: Builder, op: Op) -> Gradients:
    x, label, dy = op.inputs
    slope = g.call(op.type, x, label, g.fill(dy, 1))
    d_x = -op.grad() * op.outputs[0] / g.Clip(x, min=LEAST_PROBABILITY)
    # A vector is one row here and many for DotProduct, so its products are still to be summed.
    d_dy = g.SumToShape(g.DotProduct(op.grad(), slope), g.FlattenToVec(dy))
    return [d_x, None, g.ResizeLike(d_dy, dy)]


@gradient("MakeTwoClassGradient")
def make_two_class_gradient(g: Builder, op: Op) -> Gradients:
    ddx = op.grad()
    signs = g.MakeTwoClass(g.fill(ddx, 1)) - g.MakeTwoClass(g.fill(ddx, 0))
    return [g.Mul(signs, ddx, broadcast=1, axis=0)]


@gradient("DotProductGradient")
def dot_product_gradient(g: Builder, op: Op) -> Gradients:
    x, y, dz = op.inputs
    ddx, ddy = op.grad(0), op.grad(1) if op.has_grad(1) else g.fill(y, 0)
    d_dz = g.DotProduct(ddx, y) + g.DotProduct(ddy, x)
    return [*g.DotProductGradient(ddx, ddy, dz, outputs=2), g.ResizeLike(d_dz, dz)]


@decomposition("SquaredL2DistanceGradient", "L1DistanceGradient")
def distance_gradient(g: Builder, op: Op) -> Outputs:
    x, y, dz = op.inputs
    slope = g.Sign(x - y) if op.type == "L1DistanceGradient" else x - y
    dx = _times_rows(g, slope, dz)
    return [dx, -dx]


@decomposition("MSELossGradient", "HuberLossGradient")
def regression_gradient(g: Builder, op: Op) -> Outputs:
    x, y, dz = op.inputs
    if op.type == "MSELossGradient":
        slope = 2 * (x - y)
    else:
        slope = g.Clip(x - y, min=-float(op.arg("delta")), max=float(op.arg("delta")))
    dx = slope * (g.AveragedLossGradient(x, dz) if op.arg("reduction") == "mean" else dz)
    return [dx, -dx]


@decomposition("CosineSimilarityGradient")
def cosine_similarity_gradient(g: Builder, op: Op) -> Outputs:
    x, y, dz = op.inputs
    xx, yy = (g.Clip(g.DotProduct(each, each), min=LEAST_SQUARED_NORM) for each in (x, y))
    xy, scale = g.DotProduct(x, y), g.FlattenToVec(dz) * g.Rsqrt(xx * yy)
    dx = _times_rows(g, y - _times_rows(g, x, xy / xx), scale)
    dy = _times_rows(g, x - _times_rows(g, y, xy / yy), scale)
    return [dx, dy]


@gradient("MarginRankingCriterionGradient", "CosineEmbeddingCriterionGradient")
def hinge_gradient(g: Builder, op: Op) -> Gradients:
    """A hinge's slope is constant, so only the incoming gradient has one of its own."""
    *fixed, dloss = op.inputs
    seed = op.grad(0) - op.grad(1) if op.has_grad(1) else op.grad(0)
    return [*(None for _ in fixed), g.ResizeLike(g.call(op.type, *fixed, seed, **op.args), dloss)]


@decomposition("BernoulliJSDGradient")
def divergence_gradient(g: Builder, op: Op) -> Outputs:
    dloss, p, q = op.inputs
    middle = (p + g.ResizeLike(g.StopGradient(q), p)) / 2
    return [g.ResizeLike(dloss, p) * g.Log(p * (1 - middle) / ((1 - p) * middle)) / 2]


@gradient("DotProductWithPaddingGradient")
def padded_dot_product_gradient(g: Builder, op: Op) -> Gradients:
    x, y, dz = op.inputs
    ddx, ddy = op.grad(0), op.grad(1)

    def product(a: Value, b: Value) -> Value:
        return g.DotProductWithPadding(a, b, **op.args)

    # Only the wider of the two meets the padding, and the products with zeros take out the other's.
    d_dz = product(ddx, y) - product(g.fill(x, 0), y) + product(x, ddy) - product(x, g.fill(y, 0))
    unpadded = g.call(op.type, ddx, ddy, dz, outputs=2, replicate=op.arg("replicate"))
    return [*unpadded, g.ResizeLike(d_dz, dz)]
