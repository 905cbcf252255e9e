"""The kinds of network that a user can ask for."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

from steepest.core.errors import SteepestError, whole_number

MAX_HISTORY = 1000


@dataclasses.dataclass(frozen=True)
class Linear:
    """An affine policy over the last `history` observations and the actions between them."""

    history: int = 1
    hidden: ClassVar[tuple[int, ...]] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "history", whole_number("history", self.history, most=MAX_HISTORY))


@dataclasses.dataclass(frozen=True)
class Bilinear:
    """Affine in those inputs and in the product of each pair of them, so that one input can schedule another's gain."""

    history: int = 1
    hidden: ClassVar[tuple[int, ...]] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "history", whole_number("history", self.history, most=MAX_HISTORY))


@dataclasses.dataclass(frozen=True)
class MLP:
    """A tanh network over the last `history` observations and the actions between them."""

    hidden: tuple[int, ...] = (64, 64)
    history: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, tuple | list) or not self.hidden:
            raise SteepestError(f"hidden must list the layers' widths, such as (64, 64), not {self.hidden!r}.")
        object.__setattr__(self, "hidden", tuple(whole_number("A layer's width", n) for n in self.hidden))
        object.__setattr__(self, "history", whole_number("history", self.history, most=MAX_HISTORY))


Shape: TypeAlias = Linear | Bilinear | MLP


def to_json(shape: Shape) -> dict[str, Any]:
    return {"hidden": list(shape.hidden), "history": shape.history} | (
        {"products": True} if isinstance(shape, Bilinear) else {}
    )


def from_json(stored: Mapping[str, Any]) -> Shape:
    if stored.get("products"):
        return Bilinear(stored["history"])
    return MLP(stored["hidden"], stored["history"]) if stored["hidden"] else Linear(stored["history"])
