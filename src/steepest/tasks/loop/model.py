"""A fitted model, and its file. The file holds numbers and names, and never code."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from steepest.core import storage
from steepest.core.errors import SteepestError, finite_number, whole_number
from steepest.core.trees import Array
from steepest.tasks.loop.system import System
from steepest.tasks.loop.transfer import Transfer, responses

MAX_ORDER = 20


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """y - y0 = G(s) (u - u0), in the log's units and seconds.

    Attributes:
        transfers: The entries of G that are not zero.
        draws: Other such G that the log allows, drawn from the uncertainty of the fit.
        span: The range over which each input moved.
        noise: The standard deviation of each sensor's noise.
        error: Each output's RMS error in free-run simulation.
        params: The physical parameters, if equations were fitted; G is then their linearisation.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dt: float
    transfers: Sequence[Transfer]
    draws: Sequence[Sequence[Transfer]]
    u0: Array
    y0: Array
    span: Array
    noise: Array
    error: Array
    params: Mapping[str, float]
    notes: Sequence[str]

    def __repr__(self) -> str:
        lines = []
        for at, each in enumerate(self.transfers):
            gain, delay = np.std([(draw[at].gain, draw[at].delay) for draw in self.draws or [self.transfers]], axis=0)
            lines += [f"{self.inputs[each.input]} -> {self.outputs[each.output]}: {each}"]
            lines += [f"  gain {each.gain:.4g} ± {gain:.2g}, dead time {each.delay:.4g} ± {delay:.2g} s"]
        point = zip(self.inputs + self.outputs, [*self.u0, *self.y0], strict=True)
        lines += [f"Operating point: {', '.join(f'{name} {value:.5g}' for name, value in point)}."]
        for name, error, noise in zip(self.outputs, self.error, self.noise, strict=True):
            lines += [f"Free-run error in {name}: {error:.3g} RMS, of which sensor noise explains {noise:.3g}."]
        return "\n".join([*lines, f"Sample time: {self.dt:g} s.", *self.notes])

    def simulate(self, u: Any, y: Any = None) -> Array:
        """The outputs for inputs `u`, a row for each sample, with no feedback from any measurement.

        It starts at rest under the first input if that is held, and else at the operating point. `y`, the
        outputs measured over the first few samples, sets the starting state instead. One output gives a vector.
        """
        inputs = columns("u", u, self.inputs) - self.u0
        outputs, ones = np.zeros((len(inputs), len(self.outputs))) + self.y0, np.ones(len(inputs))
        modes: list[list[Array]] = [[] for _ in self.outputs]
        for each in self.transfers:
            own = inputs[:, each.input]
            is_held = y is None and np.ptp(own[:2]) <= 1e-3 * self.span[each.input]
            level = own[0] * (is_held and not each.integrates)
            found = responses(each.denominator, each.delay, self.dt, (own - level)[None])[:, 0]
            outputs[:, each.output] += each.numerator[::-1] @ found[: len(each.numerator)] + each.gain * level
            if y is not None:  # The step responses of s^k / denominator for k > 0 span the free responses.
                modes[each.output] += [*responses(each.denominator, 0, self.dt, ones[None])[1:, 0]]
        for at, measured in enumerate([] if y is None else columns("y", y, self.outputs)[: len(inputs)].T):
            free, count = np.reshape(modes[at], (-1, len(inputs))).T, len(measured)
            free = free / (abs(free).max(axis=0) + 1e-300)
            outputs[:, at] += free @ np.linalg.lstsq(free[:count], measured - outputs[:count, at], 1e-3)[0]
        return outputs[:, 0] if len(self.outputs) == 1 and np.shape(u)[1:] != (1,) else outputs

    def to_control(self, pade: int | None = None) -> Any:
        """G for python-control, which has no dead time: sampled exactly at `dt`, or with a Padé order, continuous."""
        import control

        if pade is None:
            system = System.of(self.transfers, len(self.outputs), len(self.inputs))
            return control.ss(*system.sampled(self.dt).matrices(), self.dt)
        grid = [[control.tf(0, 1, 0) for _ in self.inputs] for _ in self.outputs]
        for output, source, numerator, denominator, delay in self.transfers:
            grid[output][source] = control.tf(numerator, denominator) * control.tf(*control.pade(delay, pade), 0)
        return control.combine_tf(grid)

    def to_json(self) -> dict[str, Any]:
        stored = {field.name: getattr(self, field.name) for field in dataclasses.fields(Model)}
        first, *rest = ([each._asdict() for each in plant] for plant in (self.transfers, *self.draws))
        stored = storage.stamp("model") | stored | {"transfers": first, "draws": rest}
        return dict(json.loads(json.dumps(stored, default=np.ndarray.tolist)))

    def save(self, path: str | Path) -> None:
        storage.write_atomically(Path(path), json.dumps(self.to_json(), indent=1) + "\n")

    @staticmethod
    def load(path: str | Path) -> "Model":
        stored = storage.read_json(Path(path), "model")
        with storage.damage_named(Path(path)):
            inputs, outputs, notes = (tuple(map(str, stored[name])) for name in ("inputs", "outputs", "notes"))
            plants = [stored["transfers"], *stored["draws"]]
            first, *draws = ([_stored(len(outputs), len(inputs), **each) for each in plant] for plant in plants)
            forms = {tuple((each.output, each.input, len(each.denominator)) for each in p) for p in (first, *draws)}
            if not first or len(forms) > 1:
                raise ValueError("it needs a transfer function, and draws of the same form")
            sizes = {"u0": inputs, "y0": outputs, "span": inputs, "noise": outputs, "error": outputs}
            arrays = (_finite(stored[name]).reshape(len(names)) for name, names in sizes.items())
            dt = finite_number(f"dt in {path}", stored["dt"], positive=True)
            return Model(inputs, outputs, dt, first, draws, *arrays, params=dict(stored["params"]), notes=notes)  # type: ignore[misc]


def _stored(outputs: int, inputs: int, output: int, input: int, delay: float, **polynomials: Any) -> Transfer:
    numerator, denominator = _finite(polynomials["numerator"]), _finite(polynomials["denominator"])
    if not (0 < len(numerator) <= len(denominator) <= MAX_ORDER + 1 and denominator[0] and 0 <= delay < np.inf):
        raise ValueError(f"a transfer function must be proper, of order {MAX_ORDER} at most, with a delay of 0 or more")
    ends = whole_number("output", output, 0, outputs - 1), whole_number("input", input, 0, inputs - 1)
    return Transfer(*ends, numerator, denominator, float(delay))


def _finite(values: Any) -> Array:
    return np.asarray_chkfinite(values, float).ravel()


def columns(role: str, given: Any, names: Sequence[str]) -> Array:
    """`[samples, names]`, from an array or from a table that has those columns."""
    try:
        is_table = hasattr(given, "keys") and np.ndim(given) != 1
        values = np.asarray_chkfinite(np.transpose([given[name] for name in names]) if is_table else given, float)
    except (KeyError, TypeError, ValueError) as error:
        raise SteepestError(f"{role} must hold finite numbers for {', '.join(names)}: {error}") from error
    values = values[:, None] if values.ndim == 1 else values
    if values.shape[1:] != (len(names),) or not len(values):
        raise SteepestError(
            f"{role} needs a row for each sample of {', '.join(names)}; its shape is {np.shape(given)}."
        )
    return values
