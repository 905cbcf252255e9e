"""A policy as one C99 file."""

import numpy as np

from steepest.core.errors import SteepestError
from steepest.policy.actors.network import INPUT_LIMIT
from steepest.policy.export import c_text, interface
from steepest.policy.export.c_text import Body
from steepest.policy.export.constants import constants_of, first_choices, rounded_boxes
from steepest.policy.export.self_test import self_test
from steepest.policy.policy import Policy

MAX_PARAMETERS = 5_000_000

_MAX_TEST_STEPS = 8


def source(policy: Policy, double: bool = False) -> tuple[str, list[str]]:
    import jinja2

    actor, task = policy.actor, policy.about.get("task")
    if actor.size > MAX_PARAMETERS:
        raise SteepestError(f"A C file is limited to {MAX_PARAMETERS:,} parameters, not {actor.size:,}. Use ONNX.")
    first, body = first_choices(policy), (_law if actor.controller else _network)(policy, double)
    flash = sum(table.nbytes for table in body.tables.values())
    needs = f"{flash:,} bytes of constants in flash; in RAM, {body.stack:,} bytes of arrays on the stack"
    needs += f" and {body.state:,} of state" if body.state else ""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(literal=c_text.literals, definition=c_text.definition, comment=c_text.comment)
    period = interface.control_period(policy)
    text = environment.get_template(body.template).render(
        body.context,
        body=body,
        actor=actor,
        real=c_text.type_name(body.real),
        f="f" * (body.real is np.float32),
        label=task.get("label") if isinstance(task, dict) else None,
        period=period and np.float32(np.clip(period, 0, 1e38)),
        repeat=interface.timing(policy).get("action_repeat"),
        flash=flash,
        needs=needs,
        observations=c_text.identifiers("POLICY_OBS_", interface.observation_names(policy)),
        actions=c_text.identifiers("POLICY_ACT_", interface.action_names(policy)),
        discrete=interface.discrete_parts(actor.observations),
        outputs=zip(interface.action_order(actor.actions), first.astype(body.real), rounded_boxes(policy), strict=True),
        test_bytes=sum(table.nbytes for table in body.test),
    )
    return text, [f"It needs {needs}.", *body.remarks]


def _law(policy: Policy, double: bool) -> Body:
    from steepest.policy.export.law.body import body

    return body(policy, double)


def _network(policy: Policy, double: bool) -> Body:
    constants = constants_of(policy, double)
    network, real = constants.network, constants.real
    now, each = network.observations.size, np.dtype(real).itemsize
    tables = {"centre": constants.centre, "centre_rest": constants.centre_rest, "gain": constants.gain}
    for depth, (matrix, bias) in enumerate(constants.layers):
        tables |= {f"weights_{depth}": matrix.T, f"bias_{depth}": bias}
    if boxes := network.actions.continuous:
        tables |= {name: getattr(constants, name)[:boxes] for name in ("offset", "scale", "low", "high")}
    centre, gain = policy.weights.centre[:now], policy.weights.gain[:now]
    spread, steps = 1 / np.where(gain > 0, gain, 1), min(network.history + 2, _MAX_TEST_STEPS)
    return Body(
        "network.c.jinja",
        {"input_limit": real(INPUT_LIMIT), "rounds": real is np.float64 and network.actions.dtype is np.float32},
        real,
        {f"policy_{name}": table for name, table in tables.items()},
        4 * (network.shapes[0][0] + sum(network.hidden) + network.actions.outputs) + each * network.actions.size,
        each * (network.input_size - now + 1) if network.history > 1 else 0,
        self_test(policy, real, centre, spread, steps, network.units[1][0, interface.action_order(network.actions)]),
        constants.remarks,
    )
