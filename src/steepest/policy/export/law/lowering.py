"""A traced computation in fewer kinds of operation: calls inlined, constants folded, compound operations spelt out."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from steepest.core.trees import Array

_CALLS = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2"}


def lowered(program: Any) -> Any:
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in program.in_avals]
    return jax.make_jaxpr(functools.partial(evaluate, program, outermost=True))(*shapes)


def evaluate(program: Any, *arguments: Array, single: bool = False, outermost: bool = False) -> list[Array]:
    """With `single`, each operand is first rounded as a float32 would be."""
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(program, "consts", ()), *arguments), strict=True))

    def read(var: Any) -> Array:
        value = np.asarray(var.val, var.aval.dtype) if hasattr(var, "val") else values[var]
        return lax.reduce_precision(value, 8, 23) if single and value.dtype == np.float64 else value

    for eqn, following in itertools.zip_longest(jaxpr.eqns, jaxpr.eqns[1:]):
        if eqn.outvars:  # Others only print.
            origin = source_info_util.user_context(eqn.source_info.traceback)
            with origin if outermost else contextlib.nullcontext():
                results = _apply(eqn, following, [read(var) for var in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _apply(eqn: Any, following: Any, operands: list[Array]) -> list[Array]:
    name, settings = eqn.primitive.name, eqn.params
    is_constant = not any(isinstance(operand, jax.core.Tracer) for operand in operands) and "callback" not in name
    if not is_constant and (spelling := _spelling(eqn, following)):
        with jax.numpy_rank_promotion("allow"):
            return evaluate(jax.make_jaxpr(functools.partial(spelling, **settings))(*operands), *operands)
    if name in _CALLS:
        with jax.named_scope(settings["name"]) if "name" in settings else contextlib.nullcontext():
            return evaluate(settings.get("jaxpr") or settings["call_jaxpr"], *operands)
    with jax.ensure_compile_time_eval() if is_constant else contextlib.nullcontext():
        results = eqn.primitive.bind(*operands, **settings)
    return list(results) if eqn.primitive.multiple_results else [results]


def _spelling(eqn: Any, following: Any) -> Callable[..., Any] | None:
    name, settings, operands = eqn.primitive.name, eqn.params, [var.aval for var in eqn.invars]
    if settings.get("name") == "solve" and any(inner.primitive.name == "lu" for inner in settings["jaxpr"].eqns):
        return _solve if operands[0].ndim == 2 >= operands[1].ndim else None
    if name == "bitcast_convert_type" and following and following.primitive.name == "shift_right_arithmetic":
        is_signbit = getattr(following.invars[1], "val", None) == 8 * operands[0].dtype.itemsize - 1
        return (lambda x, new_dtype: -((x < 0) | (1 / x < 0)).astype(new_dtype)) if is_signbit else None
    if name == "call_hi_primitive":
        return functools.partial(eqn.primitive.to_lojax)
    if name == "conv_general_dilated":
        steps = settings["window_strides"] + settings["lhs_dilation"] + settings["rhs_dilation"]
        return _convolve if steps == (1, 1, 1) and all(each.shape[:2] == (1, 1) for each in operands) else None
    return _SPELLINGS.get(name) if settings.get("num_keys", 1) == 1 else None


def _power(x: Array, y: int) -> Array:
    if y <= 1:
        return 1 / _power(x, -y) if y < 0 else x if y else jnp.ones_like(x)
    root = _power(x, y // 2)
    return root * root * x if y % 2 else root * root


def _pad(x: Array, fill: Array, padding_config: Any) -> Array:
    with jax.ensure_compile_time_eval():
        sources = lax.pad(np.arange(x.size).reshape(x.shape), np.array(x.size), padding_config)
    return jnp.append(x, fill)[sources]


def _convolve(x: Array, kernel: Array, padding: Any, **_: Any) -> Array:
    x = jnp.pad(x.ravel(), padding)
    return (x[np.arange(x.size - kernel.size + 1)[:, None] + np.arange(kernel.size)] @ kernel.ravel())[None, None]


def _sort(*operands: Array, dimension: int, **_: Any) -> list[Array]:
    """Each key's place is the number of keys that go before it. NaN goes last."""
    keys, index = jnp.moveaxis(operands[0], dimension, -1), np.arange(operands[0].shape[dimension])
    mine, other = keys[..., None], keys[..., None, :]
    less = (other < mine) | (jnp.isnan(mine) > jnp.isnan(other))
    more = (other > mine) | (jnp.isnan(mine) < jnp.isnan(other))
    places = (less | (~more & (index < index[:, None]))).sum(-1)
    order = jnp.moveaxis((places[..., None, :] == index[:, None]).argmax(-1), -1, dimension)
    return [jnp.take_along_axis(operand, order, dimension, mode="clip") for operand in operands]


def _solve(a: Array, b: Array, **_: Any) -> Array:
    """Gauss-Jordan elimination with partial pivoting."""
    rows, index = jnp.column_stack([a, b]), np.arange(len(a))
    for k in range(len(a)):
        best = k + jnp.abs(rows[k:, k]).argmax()
        pivot = rows[best] / rows[best, k]
        rows = jnp.where((index == best)[:, None], rows[k], rows)
        rows = jnp.where((index == k)[:, None], pivot, rows - rows[:, k, None] * pivot)
    return rows[:, len(a) :].reshape(b.shape)


_SPELLINGS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("copy", "stop_gradient", "device_put", "optimization_barrier"), lambda *x, **_: x),
    "add_any": lax.add,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "integer_pow": _power,
    "logistic": lambda x, **_: 1 / (1 + lax.exp(-x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "pad": _pad,
    "polynomial": lambda x, *terms: functools.reduce(lambda sum, term: sum * x + term, terms[::-1], jnp.zeros_like(x)),
    "rsqrt": lambda x, **_: 1 / lax.sqrt(x),
    "sort": _sort,
    "split": lambda x, sizes, axis: [
        lax.slice_in_dim(x, end - size, end, axis=axis) for size, end in zip(sizes, np.cumsum(sizes), strict=True)
    ],
    "square": lambda x: x * x,
    "stack": lambda *x, axis: lax.concatenate([lax.expand_dims(part, [axis]) for part in x], axis),
    "tile": lambda x, reps: x.ravel()[np.tile(np.arange(x.size).reshape(x.shape), reps)],
    "unstack": lambda x, axis: [lax.index_in_dim(x, at, axis, keepdims=False) for at in range(x.shape[axis])],
}
