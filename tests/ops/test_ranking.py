"""Ranking losses, trees and tensor trains, whose gradients stop at the first order."""

import numpy as np
import pytest
from running import run

import opreg
from opreg import ops
from opreg.compat import hsm_util
from opreg.proto.hsm_pb2 import TreeProto
from opreg.testing import check_backward

LENGTHS = np.int32([3, 0, 4])
LABELS = np.float64([2, 0, 1, 1, 1, 0, 3])
WORDS = np.int64([0, 1, 1, 2, 3, 3, 3])


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


@pytest.mark.parametrize("lengths", [LENGTHS, None])
def test_pairwise_gradient(lengths):
    check_backward(lambda scores: ops.PairWiseLoss(scores, LABELS, lengths), normal((7, 1)))


def test_a_long_session_counts_every_pair():
    scores, labels = normal(60, 60)
    expected = np.logaddexp(0, scores - scores[:, None])[labels[:, None] > labels].mean()
    np.testing.assert_allclose(ops.PairWiseLoss(scores, labels), [expected])
    check_backward(lambda s: ops.PairWiseLoss(s, labels), [scores])


def test_a_badly_ranked_pair_has_a_finite_loss():
    scores, labels = np.float32([-500, 500]), np.float32([1, 0])
    loss, pullback = opreg.vjp(lambda s: ops.PairWiseLoss(s, labels), scores)
    assert (loss.tolist(), pullback()[0].tolist()) == ([1000], [-1, 1])


def test_lambdas_are_the_gradient_of_each_sessions_loss():
    (scores,), seed = normal(7), np.float64([2, 3, 5])
    _, pullback = opreg.vjp(lambda s: ops.LambdaRankNdcg(s, LABELS, LENGTHS)[0], scores)
    lambdas = ops.LambdaRankNdcg(scores, LABELS, LENGTHS)[1]
    np.testing.assert_allclose(pullback(seed)[0], lambdas * np.repeat(seed, LENGTHS))


def huffman_hierarchy():
    tree = TreeProto.FromString(run("HuffmanTreeHierarchy", WORDS, num_classes=4)[0])
    written = tree.SerializeToString()
    hierarchy = hsm_util.create_hierarchy(tree)
    assert tree.SerializeToString() == written  # Both number the rows alike.
    return hierarchy


def test_a_tree_gives_a_distribution_and_its_gradient():
    hierarchy = huffman_hierarchy()
    x, w, b = normal((7, 5), (hierarchy.size, 5), hierarchy.size)
    losses = ops.HSoftmax(x[[0] * 4], w, b, np.arange(4), hierarchy=hierarchy)[0]
    assert np.exp(-losses).sum() == pytest.approx(1)
    check_backward(lambda *layer: ops.HSoftmax(*layer, WORDS, hierarchy=hierarchy)[0], [x, w, b])


def test_a_tree_that_does_not_fit_is_refused():
    message = huffman_hierarchy().SerializeToString()
    x, w, b = normal((7, 5), (6, 5), 6)
    for inputs, hierarchy, cause in [
        ((x, w[:5], b[:5], WORDS), message, "the weights have 5 rows"),
        ((x, w, b, WORDS + 1), message, "4 at position 4, for which the hierarchy has no path"),
        ((x, w, b, WORDS), message[:-1], "not a serialized message"),
    ]:
        with pytest.raises(opreg.Error, match=cause):
            ops.HSoftmax(*inputs, hierarchy=hierarchy)


def test_search_names_nodes_and_words():
    leaves = hsm_util.create_node_with_words([7, 8], "leaves")
    tree = TreeProto(root_node=hsm_util.create_node_with_nodes([leaves]))
    rows = hsm_util.create_hierarchy(tree).size
    bias = np.log([1, 0.2, 0.8])
    names, scores = ops.HSoftmaxSearch(np.ones((1, 1)), np.ones((rows, 1)), bias, tree=tree, beam=1)
    assert names.tolist() == [[b"leaves", b"8", b"", b"", b""]]
    np.testing.assert_allclose(scores, [[0, -np.log(0.8), 0, 0, 0]], atol=1e-12)


def test_tensor_train_lookup_gradient():
    sizes = {"factor_i": [2, 3, 2], "factor_j": [2, 1, 3], "ranks": [1, 2, 3, 1]}
    ids, cores = np.int64([11, 0, 5, 5, 7, 2, 9]), normal((2, 1, 2, 2), (3, 2, 1, 3), (2, 3, 3, 1))
    check_backward(lambda *each: ops.TTSparseLengthsSum(*each, ids, LENGTHS, **sizes)[0], cores)
