"""Each operation of a traced computation as C, with the meaning that XLA gives it."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend import source_info_util

from steepest.core.errors import SteepestError
from steepest.policy.export import c_text
from steepest.policy.export.law.lowering import lowered
from steepest.policy.export.law.writer import Index, Value, Writer, offset, total

_LIBM = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log1p log2 sqrt cbrt floor ceil"
_ORDER = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "lt_to": "<", "le_to": "<="}
# A text that begins with "=" is the body of a function of a and b. Others are written in place.
_ANY = {name: f"({{0}} {sign} {{1}})" for name, sign in (_ORDER | {"add": "+", "sub": "-"}).items()} | {
    "neg": "(-{0})",
    "max": "=a > b ? a : b",
    "min": "=a < b ? a : b",
}
_FLOAT = _ANY | {name: name + "{f}({0})" for name in (*_LIBM.split(), "erf", "erfc", "lgamma", "round", "rint")}
_FLOAT |= {
    "mul": "({0} * {1})",
    "div": "({0} / {1})",
    "rem": "fmod{f}({0}, {1})",
    "pow": "pow{f}({0}, {1})",
    "atan2": "atan2{f}({0}, {1})",
    "nextafter": "nextafter{f}({0}, {1})",
    "abs": "fabs{f}({0})",
    "is_finite": "(isfinite({0}) != 0)",
    "sign": "=a > 0 ? 1 : a < 0 ? -1 : a",
    "max": "=a > b || a != a ? a : b",
    "min": "=a < b || a != a ? a : b",
    "lt_to": "=a < b || (b != b && a == a)",
    "le_to": "=a <= b || b != b",
}
_INTEGER = _ANY | {
    "mul": "=({t})((uint{bits}_t)a * (uint{bits}_t)b)",
    "div": "=b ? ({t})(a / b) : ({t})-1",
    "rem": "=b ? ({t})(a % b) : a",
    "abs": "=a > 0 ? a : ({t})-a",
    "sign": "=({t})(a > 0 ? 1 : a ? -1 : 0)",
    "and": "({0} & {1})",
    "or": "({0} | {1})",
    "xor": "({0} ^ {1})",
    "not": "(~{0})",
    "shift_left": "=({t})((uint{bits}_t)b < {bits} ? (uint{bits}_t)a << b : 0)",
    "shift_right_logical": "=({t})((uint{bits}_t)b < {bits} ? (uint{bits}_t)a >> b : 0)",
    "shift_right_arithmetic": "=({t})((int{bits}_t)a >> ((uint{bits}_t)b < {bits} ? b : {bits} - 1))",
}
_BOOLEAN = _ANY | {"and": "({0} && {1})", "or": "({0} || {1})", "xor": "=a != b", "not": "(!{0})"}
_BOOLEAN |= {"add": _BOOLEAN["or"], "mul": _BOOLEAN["and"]}
_ELEMENTWISE = {"f": _FLOAT, "i": _INTEGER, "u": _INTEGER, "b": _BOOLEAN}
_FAMILY = re.compile("(?!reduce$)(reduce|cum|arg|scatter)[-_]?(add|sub|mul|sum|prod|max|min|and|or|)")
_COMBINING = {"sum": "add", "prod": "mul"}
_VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "rev"}
_REREADING = {"dot_general", "scan", "while", "gather"}
_LONGEST = 72  # Of an expression that is written inside another.


class Untranslatable(SteepestError):
    """The law uses an operation that has no C."""


class Translator(Writer):
    """A method named after an operation takes its first result's shape and type, its operands and its settings."""

    def run(self, program: Any, arguments: Sequence[Value]) -> list[Value]:
        program = lowered(program)
        values = dict(zip(program.jaxpr.invars, arguments, strict=True))
        constants = dict(zip(program.jaxpr.constvars, program.consts, strict=True))

        def read(var: Any) -> Value:
            if hasattr(var, "val"):
                return self.constant(np.asarray(var.val, var.aval.dtype))
            return values.get(var) or values.setdefault(var, self.constant(np.asarray(constants[var])))

        readers: dict[int, list[Any]] = collections.defaultdict(list)
        for var in program.jaxpr.outvars:
            readers[id(var)].append(None)
        needed = []
        for eqn in reversed(program.jaxpr.eqns):
            if any(readers[id(var)] for var in eqn.outvars):
                needed.append(eqn)
                for var in eqn.invars:
                    readers[id(var)].append(eqn)
        for eqn in reversed(needed):
            operation, out = self._operation(eqn), eqn.outvars[0].aval
            results = operation(out, *map(read, eqn.invars), **eqn.params)
            if callable(results):
                results = Value(out.shape, out.dtype, results)
                is_inlined = eqn.primitive.name in _VIEWS or _is_read_once(out, readers[id(eqn.outvars[0])])
                if not is_inlined or len(results.sample) > _LONGEST:
                    results = self.copy(results)
            values.update(zip(eqn.outvars, results if isinstance(results, list) else [results], strict=True))
        return list(map(read, program.jaxpr.outvars))

    def _operation(self, eqn: Any) -> Callable[..., Any]:
        name, types = eqn.primitive.name, [str(var.aval.dtype) for var in (*eqn.invars, *eqn.outvars)]
        if not (odd := [each for each in types if each not in c_text.TYPES]):
            if name in _ELEMENTWISE[np.dtype(types[0]).kind]:
                return functools.partial(self._elementwise, name)
            if family := _FAMILY.fullmatch(name):
                return functools.partial(getattr(self, f"_{family[1]}"), _COMBINING.get(family[2], family[2]))
            if method := getattr(self, f"op_{name}", None):
                return functools.partial(method)
        inside = f", in {stack}" if (stack := str(eqn.source_info.name_stack)) else ""
        raise Untranslatable(
            f"The Controller's law cannot be exported to C: it uses `{name}`{f' on {odd[0]}' if odd else ''}{inside}, "
            f"at {source_info_util.summarize(eqn.source_info) or 'a line unknown'}."
        )

    def apply(self, name: str, dtype: Any, *operands: str) -> str:
        kind, bits, ctype = dtype.kind, 8 * dtype.itemsize, self.type_of(dtype)
        form, result = _ELEMENTWISE[kind][name], np.dtype(bool) if name in _ORDER else dtype
        # A compiler might see that a comparison of narrow, unsigned or equal integers is always true, and warn.
        is_plain = kind == "i" and bits >= 32 and "_t)" not in "".join(operands) and operands[0] != operands[-1]
        if name in _ORDER and kind != "f" and not is_plain:
            form = f"=a {_ORDER[name]} b"
        text = form.format(*operands, f="f" * (ctype == "float"), t=ctype, bits=bits)
        if text.startswith("="):
            return self.call(name, text[1:], result, [(dtype, operand) for operand in operands])
        return f"({ctype}){text}" if result.kind in "iu" and bits < 32 else text

    def cast(self, text: str, old: Any, new: Any) -> str:
        ctype = self.type_of(new)
        if self.kept_as(old) == self.kept_as(new):
            return text
        if new.kind == "b":
            return f"({text} != 0)"
        if old.kind == "f" and new.kind != "f":
            limit, (low, high) = ctype[:-2].upper(), (np.iinfo(new).min, np.iinfo(new).max)
            least, most = (self.constant(np.array(bound, old))[()] for bound in (low, high))
            floor = f"{limit}_MIN" if low else 0
            body = f"a != a ? 0 : a <= {least} ? {floor} : a >= {most} ? {limit}_MAX : ({ctype})a"
            return self.call(f"{ctype[:-2]}_of", body, new, [(old, text)])
        return f"({ctype}){text}"

    def _elementwise(self, name: str, out: Any, *x: Value, rounding_method: int = 0, **_: Any) -> Any:
        name, dtype = "rint" if rounding_method else name, x[0].dtype if out.dtype == bool else out.dtype
        return lambda i: self.apply(name, dtype, *(self.cast(each[i], each.dtype, dtype) for each in x))

    def op_convert_element_type(self, out: Any, x: Value, **_: Any) -> Any:
        is_same = self.kept_as(x.dtype) == self.kept_as(out.dtype)
        return Value(x.shape, out.dtype, x.at) if is_same else lambda i: self.cast(x[i], x.dtype, out.dtype)

    def op_select_n(self, out: Any, which: Value, *cases: Value) -> Any:
        def at(i: Index) -> str:
            text = cases[0][i]
            for number, case in enumerate(cases[1:], 1):
                text = f"({which[i]}{f' >= {number}' * (which.dtype != bool)} ? {case[i]} : {text})"
            return f"({self.type_of(out.dtype)}){text}" if out.dtype.kind in "iu" and out.dtype.itemsize < 4 else text

        return at

    def op_broadcast_in_dim(self, out: Any, x: Value, broadcast_dimensions: Sequence[int], **_: Any) -> Any:
        return lambda i: x[[i[axis] for axis in broadcast_dimensions]]

    def op_transpose(self, out: Any, x: Value, permutation: Sequence[int]) -> Any:
        return lambda i: x[[i[axis] for axis in np.argsort(permutation)]]

    def op_rev(self, out: Any, x: Value, dimensions: Sequence[int]) -> Any:
        return lambda i: x[[_mirrored(at, x.shape[axis], axis in dimensions) for axis, at in enumerate(i)]]

    def op_slice(self, out: Any, x: Value, start_indices: Index, strides: Any, **_: Any) -> Any:
        steps = strides or [1] * len(x.shape)
        return lambda i: x[[total(s, at, factors=(1, k)) for s, at, k in zip(start_indices, i, steps, strict=True)]]

    def op_squeeze(self, out: Any, x: Value, **_: Any) -> Any:
        def at(i: Index) -> str:
            if [n for n in out.shape if n != 1] == [n for n in x.shape if n != 1]:
                long = (at for at, n in zip(i, out.shape, strict=True) if n != 1)
                return x[[0 if n == 1 else next(long) for n in x.shape]]
            flat, strides = offset(i, out.shape), (math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape)))
            pairs = zip(strides, x.shape, strict=True)
            return x[[f"({flat} / {k} % {n})" if isinstance(flat, str) else flat // k % n for k, n in pairs]]

        return at

    def op_reshape(self, out: Any, x: Value, dimensions: Any, **_: Any) -> Any:
        if dimensions:
            x = Value(tuple(x.shape[axis] for axis in dimensions), x.dtype, self.op_transpose(out, x, dimensions))
        return self.op_squeeze(out, x)

    def op_concatenate(self, out: Any, *parts: Value, dimension: int) -> Value:
        result, start = self.declare(out.shape, out.dtype), [0] * len(out.shape)
        for part in parts:
            self.copy(part, _window(result, start, part.shape))
            start[dimension] += part.shape[dimension]
        return result

    def _start(self, text: str, dtype: Any, most: int) -> str:
        """An index, moved into [0, most]."""
        index, body = np.dtype("int32"), "a < 1 ? 0 : (uint64_t)a < (uint64_t)b ? (int32_t)a : b"
        return self.declare((), index, self.call("index", body, index, [(dtype, text), (index, str(most))]))[()]

    def op_dynamic_slice(self, out: Any, x: Value, *starts: Value, **_: Any) -> Value:
        room = zip(starts, np.subtract(x.shape, out.shape), strict=True)
        return _window(x, [self._start(at[()], at.dtype, most) if most else 0 for at, most in room], out.shape)

    def op_dynamic_update_slice(self, out: Any, x: Value, update: Value, *starts: Value) -> Value:
        result = self.copy(x)
        self.copy(update, self.op_dynamic_slice(update, result, *starts))
        return result

    def _locate(self, x: Value, indices: Value, i: Index, shape: Index, numbers: Any) -> tuple[Index, str]:
        """For a gather or a scatter: the element of `x` that index `i` stands for, and whether it was in range."""
        window_axes, dropped, indexed, batched, batching = numbers
        batch = [at for axis, at in enumerate(i) if axis not in window_axes]
        kept = dict(zip([a for a in range(len(x.shape)) if a not in (*dropped, *batched)], window_axes, strict=True))
        place, checks = [i[kept[axis]] if axis in kept else 0 for axis in range(len(x.shape))], []
        for axis, among in zip(batched, batching, strict=True):
            place[axis] = batch[among]
        for column, axis in enumerate(indexed):
            asked = indices[[*batch, column]]
            start = self._start(asked, indices.dtype, x.shape[axis] - (shape[kept[axis]] if axis in kept else 1))
            place[axis] = total(start, place[axis])
            checks.append(f"(int64_t){asked} == {start}")
        return place, " && ".join(checks)

    def op_gather(self, out: Any, x: Value, indices: Value, mode: Any, fill_value: Any, **settings: Any) -> Value:
        result = self.declare(out.shape, out.dtype)
        for i in self.each(out.shape):
            place, inside = self._locate(x, indices, i, out.shape, settings["dimension_numbers"])
            if inside and mode.name == "FILL_OR_DROP":
                self.set(result[i], f"{inside} ? {x[place]} : {self.constant(np.array(fill_value, x.dtype))[()]}")
            else:
                self.set(result[i], x[place])
        return result

    def _scatter(self, how: str, out: Any, x: Value, indices: Value, updates: Value, **settings: Any) -> Value:
        result = self.copy(x)
        for i in self.each(updates.shape):
            place, inside = self._locate(x, indices, i, updates.shape, settings["dimension_numbers"])
            with self.block(f"if ({inside})" if inside and settings["mode"].name != "CLIP" else ""):
                self.set(result[place], self.apply(how, x.dtype, result[place], updates[i]) if how else updates[i])
        return result

    def _fold(self, how: str, out: Any, over: Sequence[int], term: Callable[[Index, Index], str]) -> Value:
        """result[i] is term(i, j), combined over every j."""
        result = self.declare(out.shape, out.dtype)
        for i in self.each(out.shape):
            self.set(result[i], self.constant(_identity(how, out.dtype))[()])
            for j in self.each(over):
                self.set(result[i], self.apply(how, out.dtype, result[i], term(i, j)))
        return result

    def _reduce(self, how: str, out: Any, x: Value, axes: Sequence[int], **_: Any) -> Value:
        return self._fold(how, out, [x.shape[axis] for axis in axes], lambda i, j: x[_merged(i, axes, j)])

    def op_dot_general(self, out: Any, a: Value, b: Value, dimension_numbers: Any, **_: Any) -> Value:
        summed, batched = dimension_numbers
        ends = (len(batched[0]), len(a.shape) - len(summed[0]), len(out.shape))

        def term(i: Index, j: Index) -> str:
            factors = []
            for x, (start, stop), over, along in zip((a, b), itertools.pairwise(ends), summed, batched, strict=True):
                place = _merged(i[start:stop], [*along, *over], [*i[: ends[0]], *j])
                factors.append(self.cast(x[place], x.dtype, out.dtype))
            return self.apply("mul", out.dtype, *factors)

        return self._fold("add", out, [a.shape[axis] for axis in summed[0]], term)

    def _cum(self, how: str, out: Any, x: Value, axis: int, reverse: bool) -> Value:
        result, size = self.copy(x), x.shape[axis]
        for *i, j in self.each([*np.delete(x.shape, axis), max(size - 1, 0)]):
            last, this = (result[_merged(i, [axis], [_mirrored(total(j, k), size, reverse)])] for k in (0, 1))
            self.set(this, self.apply(how, x.dtype, last, this))
        return result

    def _arg(self, how: str, out: Any, x: Value, axes: Sequence[int], **_: Any) -> Value:
        """The first element that equals the extreme, which is NaN if any element is."""
        extreme = self._reduce(how, Value(out.shape, x.dtype, str), x, axes)

        def term(i: Index, j: Index) -> str:
            this = x[_merged(i, axes, j)]
            equal = self.apply("eq", x.dtype, this, extreme[i]) + f" || isnan({this})" * (x.dtype.kind == "f")
            return f"({equal} ? {j[0]} : {x.shape[axes[0]]})"

        return self._fold("min", out, [x.shape[axes[0]]], term)

    def op_cond(self, out: Any, which: Value, *operands: Value, branches: Any, **_: Any) -> list[Value]:
        results = [self.declare(each.shape, each.dtype) for each in branches[0].out_avals]
        for number, branch in enumerate(branches):
            test = f"if ({which[()]} == {number})" * (number < len(branches) - 1)
            with self.block(f"{'else' * bool(number)} {test}".strip()):
                self.assign(results, self.run(branch, operands))
        return results

    def op_while(self, out: Any, *operands: Value, cond_nconsts: int, body_nconsts: int, **parts: Any) -> list[Value]:
        fixed = cond_nconsts + body_nconsts
        carry = [self.copy(value) for value in operands[fixed:]]
        with self.block("while (1)"):
            (going,) = self.run(parts["cond_jaxpr"], [*operands[:cond_nconsts], *carry])
            # Under vmap there is a test for each member, and a member that has finished keeps its values.
            some = going = self.copy(going)
            if going.shape:
                some = self._reduce("or", Value((), going.dtype, str), going, range(len(going.shape)))
            self.line(f"if (!{some[()]}) break;")
            new = self.run(parts["body_jaxpr"], [*operands[cond_nconsts:fixed], *carry])
            if going.shape:
                pairs = zip(carry, new, strict=True)
                new = [Value(old.shape, old.dtype, self.op_select_n(old, going, old, now)) for old, now in pairs]
            self.assign(carry, new)
        return carry

    def op_scan(self, out: Any, *operands: Value, jaxpr: Any, length: int, reverse: bool, **counts: Any) -> list[Value]:
        if "ft_in" in counts:  # As newer releases of JAX give them.
            fixed, carried, _ = (len(list(group)) for group in counts["ft_in"].update(operands).unpack())
        else:
            fixed, carried = counts["num_consts"], counts["num_carry"]
        carry = [self.copy(value) for value in operands[fixed : fixed + carried]]
        stacks = [self.declare((length, *each.shape), each.dtype) for each in jaxpr.out_avals[carried:]]
        for (step,) in self.each([length]):
            row = functools.partial(_row, _mirrored(step, length, reverse))
            results = self.run(jaxpr, [*operands[:fixed], *carry, *map(row, operands[fixed + carried :])])
            self.assign([*map(row, stacks), *carry], [*results[carried:], *results[:carried]])
        return [*carry, *stacks]


def _is_read_once(out: Any, readers: list[Any]) -> bool:
    reader, *others = readers
    rereads = reader and (reader.primitive.name in _REREADING or reader.outvars[0].aval.size > out.size)
    return not (others or rereads)


def _identity(how: str, dtype: Any) -> Any:
    if how in ("max", "min") and dtype.kind != "b":
        limits = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.array(limits[how == "min"], dtype)
    return np.array({"mul": 1, "min": 1, "and": -1}.get(how, 0)).astype(dtype)


def _mirrored(at: Any, size: int, reverse: bool) -> Any:
    return total(size - 1, at, factors=(1, -1)) if reverse else at


def _merged(index: Index, axes: Sequence[int], inserted: Index) -> Index:
    placed, rest = dict(zip(axes, inserted, strict=True)), iter(index)
    return [placed[axis] if axis in placed else next(rest) for axis in range(len(index) + len(placed))]


def _window(x: Value, start: Index, shape: tuple[int, ...]) -> Value:
    start = list(start)
    return Value(shape, x.dtype, lambda i: x[list(map(total, start, i))])


def _row(at: Any, x: Value) -> Value:
    return Value(x.shape[1:], x.dtype, lambda i: x[[at, *i]])
