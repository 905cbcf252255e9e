"""The statements of one C function, over arrays that are read an element at a time."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from steepest.core.trees import Array
from steepest.policy.export import c_text

Index: TypeAlias = Sequence[Any]  # For each axis, a number or C text.
Shape: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Value:
    """`at` gives an element's C expression, so a slice, a transpose or a broadcast costs no code of its own."""

    shape: Shape
    dtype: Any
    at: Callable[[Index], str]

    def __getitem__(self, index: Index) -> str:
        return self.at([0 if size == 1 else i for i, size in zip(index, self.shape, strict=False)])

    @property
    def sample(self) -> str:
        return self[["i"] * len(self.shape)]


def total(*terms: Any, factors: Sequence[int] = ()) -> Any:
    """The sum of numbers and C texts, each times its factor. It is a number if they all are."""
    pairs = list(zip(terms, factors or [1] * len(terms), strict=True))
    texts = [term if factor == 1 else f"{factor} * {term}" for term, factor in pairs if isinstance(term, str)]
    number = int(sum(term * factor for term, factor in pairs if not isinstance(term, str)))
    text = " + ".join([str(number)] * bool(number) + texts)
    return number if not texts else text if text in terms else f"({text})"


def offset(index: Index, shape: Shape) -> Any:
    return total(*index, factors=[math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def bare(text: Any) -> str:
    """Without brackets around the whole."""
    depths = np.cumsum([(letter == "(") - (letter == ")") for letter in str(text)])
    return str(text)[1:-1] if len(depths) > 1 and depths[:-1].all() else str(text)


def stored(name: str, shape: Shape, dtype: Any) -> Value:
    return Value(shape, dtype, lambda index: f"{name}[{bare(offset(index, shape))}]" if shape else name)


class Writer:
    """With `single`, every float64 is written as a float."""

    def __init__(self, single: bool) -> None:
        self._single, self._depth, self._count = single, 1, 0
        self._lines: list[str] = []
        self.tables: dict[str, Array] = {}
        self.helpers: dict[str, str] = {}
        self.stack = 0

    def kept_as(self, dtype: Any) -> Any:
        return np.dtype(np.float32 if self._single and dtype == np.float64 else dtype)

    def type_of(self, dtype: Any) -> str:
        return c_text.type_name(self.kept_as(dtype))

    def numbers(self, values: Array) -> Array:
        """Those beyond a float's range stay finite, and tiny ones stay above zero: they often guard a division."""
        if (dtype := self.kept_as(values.dtype)).kind != "f":
            return values.astype(np.uint8) if dtype.kind == "b" else values
        size = np.clip(np.abs(values, dtype=float), np.finfo(dtype).tiny, np.finfo(dtype).max)
        return np.where(np.isfinite(values), np.sign(values) * size, values).astype(dtype)

    def constant(self, values: Array, name: str = "") -> Value:
        """One without a name is written in place where it can be."""
        dtype, values, label = values.dtype, self.numbers(values), name or f"policy_table_{len(self.tables)}"
        self.tables[label], table = values, stored(label, values.shape, dtype)
        is_uniform = values.size and (values == values.flat[0]).all()

        def at(index: Index) -> str:
            if name or not values.size or (isinstance(offset(index, values.shape), str) and not is_uniform):
                return table.at(index)
            text = c_text.literals(values.flat[0] if is_uniform else values[tuple(index)])
            return f"({text})" if text.startswith("-") else text

        return Value(values.shape, dtype, at)

    def call(self, name: str, body: str, result: Any, operands: Sequence[tuple[Any, str]]) -> str:
        """Of a function that returns `body`, in which the operands are a, b and so on."""
        name = f"policy_{name}_{self.type_of(operands[0][0]).removesuffix('_t')}"
        parameters = ", ".join(f"{self.type_of(dtype)} {chr(97 + at)}" for at, (dtype, _) in enumerate(operands))
        self.helpers[name] = f"static {self.type_of(result)} {name}({parameters}) {{ return {bare(body)}; }}"
        return f"{name}({', '.join(bare(text) for _, text in operands)})"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def set(self, target: str, text: str) -> None:
        self.line(f"{target} = {bare(text)};")

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        start = len(self._lines)
        yield
        self._depth -= 1
        if len(self._lines) == start + 1 and head.startswith("for"):
            self._lines[-2:] = [self._lines[-2][:-1] + self._lines[-1].lstrip()]
        else:
            self.line("}")

    def each(self, shape: Sequence[int]) -> Iterator[list[Any]]:
        """Yields one index, inside the loops that run over it; or none, if there are no elements."""
        if not all(shape):
            return
        with contextlib.ExitStack() as loops:
            index: list[Any] = []
            for size in shape:
                index.append(i := f"i{self._depth}" if size > 1 else 0)
                if i:
                    loops.enter_context(self.block(f"for (int {i} = 0; {i} < {size}; {i}++)"))
            yield index

    def declare(self, shape: Shape, dtype: Any, first: str = "") -> Value:
        self._count += 1
        name, size = f"v{self._count}", max(math.prod(shape), 1)
        self.stack += size * (4 if dtype.kind == "b" else self.kept_as(dtype).itemsize) * bool(shape)
        self.line(f"{self.type_of(dtype)} {name}{f'[{size}]' * bool(shape)}{first and ' = ' + bare(first)};")
        return stored(name, shape, dtype)

    def copy(self, value: Value, target: Value | None = None) -> Value:
        if target is None and not value.shape:
            return self.declare((), value.dtype, value[()])
        target = target or self.declare(value.shape, value.dtype)
        for index in self.each(value.shape):
            self.set(target[index], value[index])
        return target

    def assign(self, targets: Sequence[Value], values: Sequence[Value]) -> None:
        """All at once: each value is what it was before any target changed."""
        pairs = [(target, value) for target, value in zip(targets, values, strict=True) if target is not value]
        names = {target.sample.partition("[")[0] for target, _ in pairs}
        safe = [self.copy(value) if names & words(value.sample) else value for _, value in pairs]
        for (target, _), value in zip(pairs, safe, strict=True):
            self.copy(value, target)

    def flush(self) -> str:
        """The statements so far. A variable that nothing reads is marked so, for compilers that warn."""
        lines, self._lines = self._lines, []
        read = words("\n".join(re.sub(r"^\s*(for \(.*?\) |\w+ )*v\d+", "", line) for line in lines))
        return re.sub(
            r"(?m)^ +\w+ (v\d+)\b.*",
            lambda found: found[0] + f" (void){found[1]};" * (found[1] not in read),
            "\n".join(lines),
        )


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+(?:->\w+)?", text))
