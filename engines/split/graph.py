"""What lazy arrays are made from, read from MLX's own picture of its graph. Nothing is evaluated."""

import io
import re
from collections import defaultdict
from collections.abc import Container, Iterable

import mlx.core as mx

_EDGE = re.compile(r'^"?(\w+)"? -> "?(\w+)"?$', re.MULTILINE)


class Graph:
    def __init__(self, arrays: Iterable[mx.array]) -> None:
        """Of all that those arrays are made from."""
        self._arrays = {id(array): array for array in arrays}
        # Several Python objects may be one node, which can have one name. So each is given a child to name.
        named = {f"_{key}": mx.stop_gradient(array) for key, array in self._arrays.items()}
        mx.export_to_dot(picture := io.StringIO(), **named)
        self._inputs: defaultdict[str, list[str]] = defaultdict(list)
        for before, after in _EDGE.findall(picture.getvalue()):
            self._inputs[after].append(before)

    def node(self, array: mx.array) -> str:
        [operation] = self._inputs[f"_{id(array)}"]
        return self._inputs[operation][0]

    def sources(self, nodes: Iterable[str], ends: Container[str]) -> set[str]:
        """The first of `ends` on each way back from the nodes, which may be such a node itself."""
        left, found = list(nodes), set()
        seen = set(left)
        while left:
            if (node := left.pop()) in ends:
                found.add(node)
            else:
                left += (new := [one for one in self._inputs.get(node, ()) if one not in seen])
                seen.update(new)
        return found
