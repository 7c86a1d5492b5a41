"""Building the trees that HSoftmax and HSoftmaxSearch take."""

from collections.abc import Iterable

from opreg.proto.hsm_pb2 import HierarchyProto, NodeProto, PathNodeProto, TreeProto

__all__ = ["create_hierarchy", "create_node_with_nodes", "create_node_with_words"]


def create_node_with_words(words: Iterable[int], name: str = "node") -> NodeProto:
    return NodeProto(name=name, word_ids=words)


def create_node_with_nodes(nodes: Iterable[NodeProto], name: str = "node") -> NodeProto:
    return NodeProto(name=name, children=nodes)


def create_hierarchy(tree_proto: TreeProto) -> HierarchyProto:
    """Return the path to each word, and set each node's `offset` to its first row of weights."""
    hierarchy = HierarchyProto(size=0)

    def visit(node: NodeProto, above: list[PathNodeProto]) -> None:
        branches = [*node.children, *node.word_ids]
        node.offset = hierarchy.size
        hierarchy.size += len(branches)
        for target, branch in enumerate(branches):
            path = [*above, PathNodeProto(index=node.offset, length=len(branches), target=target)]
            if isinstance(branch, NodeProto):
                visit(branch, path)
            else:
                hierarchy.paths.add(word_id=branch, path_nodes=path)

    visit(tree_proto.root_node, [])
    return hierarchy
