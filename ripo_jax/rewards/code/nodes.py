"""The linked lists and trees that LeetCode's programs and tests use without defining them."""

from collections.abc import Iterable
from typing import Any


class ListNode:
    def __init__(self, val: Any = 0, next: "ListNode | None" = None) -> None:
        self.val = val
        self.next = next


class TreeNode:
    def __init__(self, val: Any = 0, left: "TreeNode | None" = None, right: "TreeNode | None" = None) -> None:
        self.val = val
        self.left = left
        self.right = right


def list_node(values: list[Any]) -> ListNode | None:
    head = None
    for value in reversed(values):
        head = ListNode(value, head)
    return head


def list_values(node: ListNode | None) -> list[Any]:
    values = []
    while node is not None:
        values.append(node.val)
        node = node.next
    return values


def tree_node(values: Iterable[Any]) -> TreeNode | None:
    """A tree, from values in level order, with None for a missing child."""
    nodes = [None if value is None else TreeNode(value) for value in values]
    children = iter(nodes[1:])
    for node in filter(None, nodes):
        node.left = next(children, None)
        node.right = next(children, None)
    return nodes[0] if nodes else None


def tree_values(root: TreeNode | None) -> list[Any]:
    nodes = [root]
    for node in nodes:
        if node is not None:
            nodes += [node.left, node.right]
    return [None if node is None else node.val for node in nodes]


NAMES = {
    "ListNode": ListNode,
    "TreeNode": TreeNode,
    "list_node": list_node,
    "tree_node": tree_node,
    "is_same_list": lambda a, b: list_values(a) == list_values(b),
    "is_same_tree": lambda a, b: tree_values(a) == tree_values(b),
}
