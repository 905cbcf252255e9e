"""A Controller's part of the C file."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from steepest.core import trees
from steepest.core.errors import SteepestError
from steepest.core.runtime import jax_scope
from steepest.core.trees import Array
from steepest.policy.export import c_text, interface, precision
from steepest.policy.export.constants import inward
from steepest.policy.export.law.lowering import lowered
from steepest.policy.export.law.rehearsal import rehearse
from steepest.policy.export.law.translation import Translator, Untranslatable
from steepest.policy.export.law.writer import Value, stored, words
from steepest.policy.export.self_test import self_test
from steepest.policy.policy import Policy

_TEST_STEPS = (16, 128)  # Within these, enough to fill the memory if it is a delay line.
_ADVICE = (
    "Write it with jax.numpy: jnp.clip and jnp.array for np.clip and np.array, jnp.where(test, a, b) for `if`, "
    "jnp.minimum and jnp.maximum for min and max, & and | for `and` and `or`, x.at[i].set(v) for x[i] = v, and no "
    "float() or int(). Keep all that changes in its memory. A .json file holds the parameters alone."
)


def body(policy: Policy, double: bool) -> c_text.Body:
    actor: Any = policy.actor
    if actor.obstacle:
        raise SteepestError(f"The Controller's law cannot be exported to C: {actor.obstacle}. {_ADVICE}")
    params = {name: np.asarray(value) for name, value in policy.params.items()}
    if not np.isfinite(policy.weights.params).all():
        raise SteepestError("This policy holds a number that is not finite, so it cannot be exported.")
    try:
        return _translated(policy, params, {}, double)
    except Untranslatable:  # What depends on the parameters alone, such as a matrix exponential, can be done now.
        return _translated(policy, {}, params, double)


def _translated(policy: Policy, named: dict[str, Array], folded: dict[str, Array], double: bool) -> c_text.Body:
    actor: Any = policy.actor
    memory, size = trees.flatten(actor.first_memory), actor.observations.size

    def step(params: list[Array], observation: Array, leaves: list[Array]) -> Any:
        given = dict(zip(named, params, strict=True)) | {name: jnp.asarray(value) for name, value in folded.items()}
        nested = trees.refill(actor.first_memory, dict(zip(memory, leaves, strict=True)))
        return actor.step(jnp, given, observation, nested)

    with jax_scope():
        program = lowered(traced := jax.make_jaxpr(step)([*named.values()], np.zeros(size), [*memory.values()]))
        found = rehearse(policy, program, [*named.values()], [*memory.values()])
        real = np.float64 if double or found.too_fine else np.float32
        writer = Translator(single=real is np.float32 and not found.drifts)
        context = _write(policy, traced, named, memory, writer, real)
    used, each = words(context["act"] + context["reset"]), writer.kept_as(np.float64).itemsize
    tables = {name: table for name, table in writer.tables.items() if name in used}
    helpers = [text for name, text in writer.helpers.items() if name in used]
    remembered = sum(leaf.size for leaf in memory.values())
    steps = int(np.clip(remembered + 8, *_TEST_STEPS))
    remarks = [precision.explanation(found.too_fine)] if real is np.float64 else []
    if found.drifts and not remarks:
        remarks = ["It computes and remembers in doubles, as floats would change this law's actions."]
    return c_text.Body(
        "law.c.jinja",
        context | {"helpers": helpers, "used": used, "folded": folded},
        real,
        tables,
        writer.stack + np.dtype(real).itemsize * actor.actions.size,
        each * remembered or 1,
        self_test(policy, real, found.centre, found.spread, steps, found.size),
        remarks,
    )


def _write(
    policy: Policy, program: Any, params: dict[str, Array], memory: dict[str, Array], writer: Translator, real: Any
) -> dict[str, Any]:
    actions, wide, outer = policy.actor.actions, np.dtype(np.float64), np.dtype(real)
    names = c_text.identifiers("POLICY_OBS_", interface.observation_names(policy))
    constants = c_text.identifiers("policy_param_", map(str, params))
    fields = [(name if path else "memory", path) for name, path in c_text.identifiers("memory_", memory)]
    state = [stored(f"state->{field}", memory[path].shape, wide) for field, path in fields]
    writer.assign(state, [writer.constant(leaf) for leaf in memory.values()])
    reset = writer.flush()

    def observed(index: Any) -> str:
        place = index[0] if isinstance(index[0], str) else names[index[0]][0]
        return writer.cast(f"observation[{place}]", outer, wide)

    arguments = [writer.constant(value, name) for (name, _), value in zip(constants, params.values(), strict=True)]
    action, *remembered = writer.run(program, [*arguments, Value((len(names),), wide, observed), *state])
    chosen = stored("chosen", action.shape, outer)
    writer.copy(Value(action.shape, outer, lambda i: writer.cast(action[i], action.dtype, outer)), chosen)
    # The float nearest to a bound may lie outside it.
    low, high = inward(actions.low, actions.high, real)
    for how, bounds, inner in (("max", actions.low, low), ("min", actions.high, high)):
        for at in np.flatnonzero(np.isfinite(bounds) & (bounds.astype(real) != inner)).tolist():
            writer.set(chosen[[at]], writer.apply(how, outer, chosen[[at]], writer.constant(inner)[[at]]))
    writer.assign(state, remembered)
    declared = [(writer.type_of(wide), field, memory[path].shape and memory[path].size, path) for field, path in fields]
    return {"reset": reset, "act": writer.flush(), "fields": declared}
