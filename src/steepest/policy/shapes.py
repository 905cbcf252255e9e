"""The kinds of network that a user can ask for."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from steepest.core.errors import SteepestError, whole_number

MAX_HISTORY = 1000


class Shape:
    history: int
    hidden: tuple[int, ...] = ()
    products: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "history", whole_number("history", self.history, most=MAX_HISTORY))


@dataclasses.dataclass(frozen=True)
class Linear(Shape):
    """An affine policy over the last `history` observations and the actions between them."""

    history: int = 1


@dataclasses.dataclass(frozen=True)
class Bilinear(Shape):
    """Affine in those inputs and in the product of each pair of them, so that one input can schedule another's gain."""

    history: int = 1
    products: ClassVar = True


@dataclasses.dataclass(frozen=True)
class MLP(Shape):
    """A tanh network over the last `history` observations and the actions between them."""

    hidden: tuple[int, ...] = (64, 64)
    history: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, tuple | list) or not self.hidden:
            raise SteepestError(f"hidden must list the layers' widths, such as (64, 64), not {self.hidden!r}.")
        object.__setattr__(self, "hidden", tuple(whole_number("A layer's width", n) for n in self.hidden))
        super().__post_init__()


KINDS: dict[str, Any] = {"linear": Linear, "bilinear": Bilinear, "mlp": MLP}
_HISTORY = re.compile(r"(?:^|,)history=(\d{1,9})(?=,|$)")
_WIDTHS = re.compile(r"(?:hidden=)?\d+([x,]\d+)*")


def parse(text: str) -> Shape | None:
    """From a name such as "mlp", "linear:history=4" or "mlp:128x128,history=4". None if it names no kind."""
    name, options, *_ = [*re.split("[:,]", text.lower().replace(" ", ""), maxsplit=1), ""]
    if name not in KINDS:
        return None
    history = _HISTORY.search(options)
    layers = _HISTORY.sub("", options, count=1).lstrip(",")
    given: dict[str, Any] = {"history": int(history[1])} if history else {}
    if layers and not _WIDTHS.fullmatch(layers):
        example = "mlp:128x128, mlp:history=4 or mlp:128x128,history=4" if name == "mlp" else f"{name}:history=4"
        raise SteepestError(f"The policy {text!r} is not understood. Write it like {example}.")
    if layers and name != "mlp":
        raise SteepestError(f"A {name} policy has no hidden layers. Write mlp:{layers}, or {name}:history=4.")
    if layers:
        given["hidden"] = tuple(map(int, re.findall(r"\d+", layers)))
    shape: Shape = KINDS[name](**given)
    return shape


def to_json(shape: Shape) -> dict[str, Any]:
    return {"hidden": list(shape.hidden), "history": shape.history} | ({"products": True} if shape.products else {})


def from_json(stored: Mapping[str, Any]) -> Shape:
    if stored.get("products"):
        return Bilinear(stored["history"])
    return MLP(stored["hidden"], stored["history"]) if stored["hidden"] else Linear(stored["history"])
