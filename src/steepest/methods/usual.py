"""Defaults that a GPU may enlarge, told apart from the same number chosen by the user."""

from dataclasses import dataclass

from steepest.methods.declare import Method


class Usual:
    """Marks a number that suits a CPU, and that nobody asked for."""


class UsualCount(int, Usual):
    pass


class UsualStep(float, Usual):
    pass


@dataclass(frozen=True, kw_only=True)
class Resizable(Method):
    def __post_init__(self) -> None:
        usual = {name: value for name, value in vars(self).items() if isinstance(value, Usual)}
        super().__post_init__()
        vars(self).update(usual)  # Checking made plain numbers of them.

    def leaves_open(self, name: str) -> bool:
        """Whether there is such a setting, and the user has not chosen it."""
        return isinstance(getattr(self, name, False), Usual | None)
