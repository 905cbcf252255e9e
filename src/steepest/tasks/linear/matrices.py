"""A linear system's matrices, from the forms in which people type and save them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.trees import Array

MAX_DIMENSION = 1000
"""The most states, and the most inputs."""

_LARGEST = 1e12  # Beyond it, a step's cost would pass for an overflow.
_ROUNDING = 1e-6  # Beside the diagonal, what a matrix saved in float32 can be off by.


def dynamics(a: Any, b: Any, e: Any = None) -> tuple[Array, Array]:
    """A and B, with the mass matrix E divided out."""
    a, b = np.atleast_2d(numbers("A", a)), numbers("B", b)
    states = len(a)
    if a.shape != (states, states):
        raise SteepestError(f"A must be square, with a row and a column for each state; it is {_shape(a)}.")
    # A flat list reaches a .mat file as one row.
    if states == 1 or b.shape in ((states,), (1, states)):
        b = b.reshape(states, -1) if b.ndim < 2 or len(b) == 1 else b
    if b.ndim != 2 or len(b) != states:
        hint = " Is it transposed?" if b.shape[1:] == (states,) else ""
        raise SteepestError(f"B must have a row for each of A's {states} states; it is {_shape(b)}.{hint}")
    if e is None:
        return a, b
    e = np.atleast_2d(numbers("E", e))
    if e.shape != a.shape:
        raise SteepestError(f"E, the mass matrix, must be {states}x{states} like A; it is {_shape(e)}.")
    balanced = e
    for axis in (1, 0):  # So that the units of equations and states do not pass for singularity.
        balanced = balanced / np.abs(balanced).max(axis, keepdims=True).clip(1e-300)
    if np.linalg.matrix_rank(balanced, rtol=1e-12) < states:
        raise SteepestError("E, the mass matrix, is singular. Eliminate the algebraic equations first.")
    return numbers("inv(E) A", np.linalg.solve(e, a)), numbers("inv(E) B", np.linalg.solve(e, b))


def weight(name: str, given: Any, size: int, definite: bool) -> Array:
    """Q or R from a matrix, its diagonal, or one number for the whole diagonal."""
    matrix = numbers(name, given)
    if matrix.size == 1 or matrix.squeeze().shape == (size,):
        matrix = np.diag(np.broadcast_to(matrix.ravel(), size))
    if matrix.shape != (size, size):
        raise SteepestError(
            f"{name} must be {size}x{size}, a diagonal of {size}, or one number; it is {_shape(matrix)}."
        )
    unitless = _unitless(matrix)
    if np.abs(unitless - unitless.T).max() > _ROUNDING:
        raise SteepestError(f"{name} must be symmetric, and differs from its transpose.")
    matrix = (matrix + matrix.T) / 2
    if not is_positive(matrix, definite):
        kind = "definite, so that every input has a cost" if definite else "semidefinite, so that no cost is negative"
        least = np.linalg.eigvalsh(matrix)[0]
        raise SteepestError(f"{name} must be positive {kind}; its smallest eigenvalue is {least:.6g}.")
    return matrix


def is_positive(matrix: Array, definite: bool) -> bool:
    """Whether a symmetric matrix is positive definite, or semidefinite up to rounding."""
    if not definite:
        return bool(np.linalg.eigvalsh(_unitless(matrix))[0] > -_ROUNDING)
    diagonal = np.diag(matrix)
    return bool(diagonal.min() > 0 and np.linalg.eigvalsh(matrix / np.sqrt(np.outer(diagonal, diagonal)))[0] > 1e-12)


def per_state(name: str, given: Any, states: int, spread: bool = False) -> Array:
    values = numbers(name, given)
    if values.size != 1 and values.squeeze().shape != (states,):
        raise SteepestError(f"{name} must be one number, or one for each of {states} states; it is {_shape(values)}.")
    if spread and (values < 0).any():
        raise SteepestError(f"{name} is a standard deviation, and cannot be negative.")
    return np.broadcast_to(values.ravel(), states).copy()


def names(name: str, given: Any, count: int) -> tuple[str, ...]:
    if given is None:
        return ()
    found = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if len(found) != count or not all(isinstance(one, str) for one in found):
        raise SteepestError(f"{name} must be a list of {count} strings.")
    return tuple(map(str, found))


def hold(a: Array, b: Array, dt: float) -> tuple[Array, Array]:
    """The discrete system that dx/dt = Ax + Bu becomes when each input is held for `dt`."""
    import scipy.linalg

    states, inputs = b.shape
    with np.errstate(all="ignore"):
        joint = scipy.linalg.expm(dt * np.block([[a, b], [np.zeros((inputs, states + inputs))]]))
    if not (np.abs(joint) < _LARGEST).all():
        raise SteepestError(f"A grows more than {_LARGEST:g} times in one sample time of {dt:g}. Shorten dt.")
    return joint[:states, :states], joint[:states, states:]


def numbers(name: str, given: Any) -> Array:
    """A finite float64 copy of a number, a list or a matrix."""
    if given is None:
        raise SteepestError(f"{name} is missing. A linear system needs A, B, Q and R.")
    _check_size(name, given)  # Before a sparse matrix is filled in.
    try:
        values = np.asarray(given.toarray() if hasattr(given, "toarray") else given)
    except ValueError as error:
        raise SteepestError(f"The rows of {name} must all have the same length.") from error
    if values.dtype.kind not in "biuf" or values.ndim > 2 or not values.size:
        raise SteepestError(f"{name} must be a real number, a list of them, or a list of rows; not {given!r:.60}.")
    _check_size(name, values)
    values = np.array(values, float, order="C")
    if not (np.abs(values) <= _LARGEST).all():
        raise SteepestError(f"{name} must hold finite numbers, none larger than {_LARGEST:g}.")
    return values


def _unitless(matrix: Array) -> Array:
    """With a unit diagonal, so that a large weight on one state hides no fault in another's."""
    size = np.sqrt(np.maximum(np.abs(np.diag(matrix)), 1e-9 * np.abs(matrix).max() or 1.0))
    return matrix / np.outer(size, size)


def _check_size(name: str, values: Any) -> None:
    if max(getattr(values, "shape", ()), default=0) > MAX_DIMENSION:
        raise SteepestError(f"{name} is too large: the limit is {MAX_DIMENSION:,} states and {MAX_DIMENSION:,} inputs.")


def _shape(values: Array) -> str:
    return ("one number", f"a list of {values.size}", "x".join(map(str, values.shape)))[values.ndim]
