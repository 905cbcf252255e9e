"""Nested tuples, lists and dicts of arrays, walked without importing JAX."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

Array: TypeAlias = Any
"""A NumPy or a JAX array: most of the mathematics serves both."""

Namespace: TypeAlias = Any
"""`numpy` or `jax.numpy`."""

Tree = TypeVar("Tree")


def map_leaves(function: Callable[[str, Any], Any], tree: Tree, path: str = "") -> Tree:
    """`tree` with each leaf replaced by `function(dotted path, leaf)`. None has no leaves."""

    def child(key: object, value: Any) -> Any:
        return map_leaves(function, value, f"{path}.{key}" if path else str(key))

    node: Any = tree
    if isinstance(node, Mapping):
        node = {key: child(key, value) for key, value in node.items()}
    elif hasattr(node, "_fields"):
        node = type(node)(*map(child, node._fields, node))
    elif isinstance(node, tuple | list):
        node = type(node)(child(index, value) for index, value in enumerate(node))
    elif node is not None:
        node = function(path, node)
    result: Tree = node
    return result


def flatten(tree: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    map_leaves(leaves.__setitem__, tree)
    return leaves


def refill(template: Tree, leaves: Mapping[str, Any]) -> Tree:
    """The inverse of `flatten`, given any tree of the same structure."""
    return map_leaves(lambda path, _: leaves[path], template)


def branch(leaves: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The part of a flattened tree that lies under `name`."""
    prefix = f"{name}."
    return {path.removeprefix(prefix): leaf for path, leaf in leaves.items() if path.startswith(prefix)}
