"""Exports, compiled by gcc and run by onnxruntime, against the policy in Python."""

import ctypes
import json
import re
import subprocess

import hypothesis
import hypothesis.strategies as st
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from typer.testing import CliRunner

import steepest
from steepest import cli
from steepest.policy.actors.base import Weights
from steepest.policy.actors.controller import ControllerActor
from steepest.policy.actors.network import Network
from steepest.policy.export import c99, gains
from steepest.policy.spaces import Actions, Observations, Space

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wdouble-promotion", "-Werror", "-pedantic", "-Wconversion", "-Wshadow"]
# Each runs in OpenCV 4.14, which lacks CastLike and gets Gather and Pad wrong.
PLAIN = {
    "Add",
    "ArgMax",
    "Cast",
    "Clip",
    "Concat",
    "Gemm",
    "Max",
    "Min",
    "Mul",
    "Round",
    "Slice",
    "Sqrt",
    "Sub",
    "Tanh",
}


def box(low, high, dtype=np.float32):
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


VECTOR = box([-3] * 3, [3] * 3)
UNEVEN = box([-np.inf, 0, 10, -0.1], [np.inf, np.inf, 30, 0.1], np.float64)
NESTED = spaces.Dict(
    [
        ("mode", spaces.Discrete(3, start=-1)),
        ("arm", spaces.Tuple([spaces.MultiBinary(2), box([[-1, 0], [2, 3]], [[1, 5], [4, 9]])])),
        ("gear", box([0], [7], np.int32)),
        ("dials", spaces.MultiDiscrete([2, 4], start=[5, -2])),
    ]
)
KINDS = {
    "box": (VECTOR, UNEVEN),
    "scalar": (box(-1, 1), box(-2, 5)),
    "discrete": (spaces.Discrete(5, start=2), spaces.Discrete(4, start=-3)),
    "multi": (spaces.MultiDiscrete([[2, 3], [4, 2]]), spaces.MultiDiscrete([3, 5], start=[1, -1])),
    "binary": (spaces.MultiBinary([2, 2]), spaces.MultiBinary(3)),
    "integers": (spaces.Box(0, 9, (2, 2), np.uint8), box([-4, 0], [4, 9], np.int64)),
    "nested": (NESTED, NESTED),
}


def layouts(observation_space, action_space):
    return (
        Observations(Space.describe(observation_space, "observation")),
        Actions(Space.describe(action_space, "action")),
    )


def random_policy(observation_space, action_space, hidden=(), history=1, seed=0, about=None, products=False, **changes):
    network = Network(*layouts(observation_space, action_space), hidden, history, products=products)
    rng = np.random.default_rng(seed)
    # Small weights on the window keep the loop through past actions from amplifying rounding.
    params = rng.normal(0, 0.6 / np.sqrt(network.input_size), network.size).astype(np.float32)
    centre, gain = rng.normal(size=network.input_size), rng.uniform(0.2, 1.5, network.input_size)
    gain[network.observations.size :] *= 0.2
    weights = Weights(params, centre, gain, np.ones(network.actions.outputs, np.float32))
    return steepest.Policy(network, weights._replace(**changes), about)


def samples(space, count=12, seed=0):
    space.seed(seed)
    return [space.sample() for _ in range(count)]


def in_python(policy, observations):
    policy.reset()
    split = policy.actor.actions.space.split
    return np.array([np.concatenate([np.ravel(part) for part in split(policy(one))]) for one in observations], float)


def compiled(policy, folder, *flags):
    source = steepest.export(policy, folder / "policy.c")
    subprocess.run(["gcc", *STRICT, *flags, "-shared", "-fPIC", source, "-o", folder / "policy.so", "-lm"], check=True)
    return ctypes.CDLL(str(folder / "policy.so"))


def in_c(library, policy, rows):
    state = [ctypes.create_string_buffer(b"\xff" * 4096)] if policy.actor.history > 1 else []
    actions = np.zeros((len(rows), policy.actor.actions.size), rows.dtype)
    if state:
        library.policy_reset(*state)
    for row, action in zip(rows, actions, strict=True):
        library.policy_act(row.ctypes, action.ctypes, *state)
    return actions


def session_of(policy, folder):
    path = steepest.export(policy, folder / "policy.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert {node.op_type for node in onnx.load(path).graph.node} <= PLAIN
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def in_onnx(session, rows):
    if len(session.get_inputs()) == 1:
        return session.run(["action"], {"observation": rows})[0]
    state, actions = np.zeros((1, session.get_inputs()[1].shape[1]), rows.dtype), []
    for row in rows:
        action, state = session.run(["action", "next_state"], {"observation": row[None], "state": state})
        actions.append(action[0])
    return np.array(actions)


def check_agreement(policy, space, observations, folder, *flags, real=np.float32):
    """To 1e-5 of each action's range, or of its size where it has no range. Returns both exports' actions."""
    rows = np.array([spaces.flatten(space, one) for one in observations], real)
    expected, library = in_python(policy, observations), compiled(policy, folder, *flags)
    leaves = policy.actor.actions.leaves
    ranges = np.concatenate([np.subtract(leaf.high, leaf.low) for leaf in leaves])
    tolerance = 1e-5 * np.where(np.isfinite(ranges), ranges, np.maximum(np.abs(expected).max(axis=0), 1))
    assert library.policy_self_test() == 0
    results = in_c(library, policy, rows), in_onnx(session_of(policy, folder), rows)
    for actions in results:
        assert (np.abs(actions - expected) <= tolerance).all(), (actions, expected)
    return results


@pytest.mark.parametrize(("hidden", "history"), [((), 1), ((8, 5), 3), ((), 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_exports_agree_with_python_for_every_kind_of_space(kind, hidden, history, tmp_path):
    observation_space, action_space = KINDS[kind]
    policy = random_policy(observation_space, action_space, hidden, history)
    check_agreement(policy, observation_space, samples(observation_space), tmp_path, "-O2" if hidden else "-O0")


@pytest.mark.parametrize(("kind", "history"), [("box", 1), ("box", 2), ("scalar", 1), ("discrete", 1)])
def test_exports_of_a_bilinear_policy_agree_with_python(kind, history, tmp_path):
    policy = random_policy(*KINDS[kind], history=history, products=True)
    check_agreement(policy, KINDS[kind][0], samples(KINDS[kind][0]), tmp_path)


_LEAVES = st.sampled_from([space for name, pair in KINDS.items() if name != "nested" for space in pair])
_SPACES = st.recursive(
    _LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.text(max_size=6), inner, min_size=1, max_size=3).map(spaces.Dict)
    ),
    max_leaves=4,
)


@hypothesis.settings(max_examples=15)
@hypothesis.given(_SPACES, _SPACES, st.lists(st.integers(1, 9), max_size=3), st.integers(1, 4), st.integers(0, 99))
def test_exports_agree_on_any_nesting(tmp_path_factory, observation_space, action_space, hidden, history, seed):
    policy = random_policy(observation_space, action_space, tuple(hidden), history, seed)
    check_agreement(policy, observation_space, samples(observation_space, 6, seed), tmp_path_factory.mktemp("any"))


@pytest.mark.parametrize("hidden", [(), (16, 16)])
def test_saturating_inputs_give_legal_actions_within_uneven_bounds(hidden, tmp_path):
    policy = random_policy(VECTOR, UNEVEN, hidden)
    policy = steepest.Policy(policy.actor, policy.weights._replace(params=3 * policy.weights.params))
    rng = np.random.default_rng(1)
    observations = (rng.normal(size=(60, 3)) * np.geomspace(0.1, 1e6, 60)[:, None]).astype(np.float32)
    for actions in check_agreement(policy, VECTOR, observations, tmp_path):
        assert all(UNEVEN.contains(action.astype(float)) for action in actions)
        assert {10.0, 30.0} <= set(actions[:, 2].tolist())


@pytest.mark.parametrize("hidden", [(), (8,)])
def test_inputs_with_a_large_offset_stay_accurate(hidden, tmp_path):
    centre = np.array([1e6 + 0.03, 350.00001, -101325.3])
    gain = np.array([1.0, 1e3, 5.0])
    policy = random_policy(VECTOR, box([-9], [9]), hidden, centre=centre, gain=gain)
    observations = (centre + np.random.default_rng(0).normal(size=(20, 3)) / gain).astype(np.float32)
    actions, _ = check_agreement(policy, VECTOR, observations, tmp_path, "-O2")
    assert np.ptp(actions) > 0.5


WIDE = spaces.Box(-np.inf, np.inf, (2,), np.float64)


def offset_policy(centre, spread, actions, hidden=(), history=1):
    """Its second input lies at centre ± spread. Returns it with observations like those."""
    resting, scale = (np.mean([actions.high, sign * actions.low]) for sign in (1, -1))
    centres, spreads = (
        np.array(row[:2] + row * (history - 1), float) for row in ([0, centre, resting], [1, spread, 5 * scale])
    )
    about = {"observation_names": ["speed", "northing"], "action_names": ["thrust"]}
    policy = random_policy(WIDE, actions, hidden, history, 3, about, centre=centres, gain=1 / spreads)
    return policy, centres[:2] + spreads[:2] * np.random.default_rng(0).normal(size=(20, 2))


@pytest.mark.parametrize(("hidden", "history"), [((), 1), ((), 2), ((6,), 3)])
@pytest.mark.parametrize(
    ("centre", "spread", "actions", "named"),
    [
        (5.2e6, 1, box([-1], [1]), "northing"),
        (101325, 0.005, box([-1], [1], float), "northing"),
        (-1.7e9, 0.01, box([1e5], [1e5 + 2]), "northing"),
        (0, 1, box([9.19e9], [9.19e9 + 3], float), "thrust"),
    ],
)
def test_an_offset_that_floats_cannot_resolve_makes_the_interface_double(
    centre, spread, actions, named, hidden, history, tmp_path
):
    policy, observations = offset_policy(centre, spread, actions, hidden, history)
    for given in check_agreement(policy, WIDE, observations, tmp_path, "-O2", real=np.float64):
        assert len(np.unique(given)) > 10
    assert f"too few digits for '{named}'." in (tmp_path / "policy.c").read_text()


def test_the_self_test_fails_where_a_double_is_only_a_float(tmp_path):
    steepest.export(offset_policy(5.2e6, 1, box([-1], [1]))[0], tmp_path / "policy.c")
    (tmp_path / "main.c").write_text(
        "#include <math.h>\n#include <stddef.h>\n#define double float\n"
        '#include "policy.c"\nint main(void) { return policy_self_test(); }'
    )
    subprocess.run(["gcc", "main.c", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], check=False).returncode > 0


@pytest.mark.parametrize(("centre", "spread"), [(293.15, 1), (101325, 500), (0, 1e-9)])
def test_float64_inputs_that_floats_resolve_stay_floats_unless_asked(centre, spread, tmp_path):
    policy, observations = offset_policy(centre, spread, box([-1], [1], float), history=2)
    check_agreement(policy, WIDE, observations, tmp_path)
    assert "double" not in (tmp_path / "policy.c").read_text() + gains.to_json(policy)
    assert "(const double *observation," in steepest.export(policy, tmp_path / "policy.c", double=True).read_text()


def test_written_and_printed_gains_have_the_digits_that_an_offset_needs():
    policy, observations = offset_policy(101325, 0.005, box([-9], [9]))
    assert json.loads(gains.to_json(policy))["precision"] == "double"
    *k, b = (float(line.split()[-1]) for line in gains.describe(policy)[2:5])
    np.testing.assert_allclose(np.clip(b - observations @ k, -9, 9), in_python(policy, observations)[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "illegal"),
    [
        ("discrete", [[0, 0, 0, 0, 0], [3, 0, 0, 0, 0], [0, 1, 1, 0, 0], [0.5, 0.5, 0, 0, 0]]),
        ("multi", [[1, 1, 0, 0, 0, 1, 0, 0, 0, 1, 0]]),
        ("binary", [[0, 2, 0, 1]]),
    ],
)
def test_a_discrete_observation_outside_its_space_gives_no_action(kind, illegal, tmp_path):
    policy, space = random_policy(*KINDS[kind]), KINDS[kind][0]
    rows = np.array([*illegal, spaces.flatten(space, samples(space)[0])], np.float32)
    for actions in in_c(compiled(policy, tmp_path), policy, rows), in_onnx(session_of(policy, tmp_path), rows):
        assert np.isnan(actions[:-1]).all()
        assert np.isfinite(actions[-1]).all()


def test_reset_forgets_the_last_episode(tmp_path):
    policy = random_policy(VECTOR, UNEVEN, history=3)
    library, rows = compiled(policy, tmp_path), np.array(samples(VECTOR, 4))
    state, actions = ctypes.create_string_buffer(4096), np.zeros((2, 4, 4), np.float32)
    for episode in actions:
        library.policy_reset(state)
        for row, action in zip(rows, episode, strict=True):
            library.policy_act(row.ctypes, action.ctypes, state)
    np.testing.assert_array_equal(actions[0], actions[1])


def test_the_self_test_notices_a_wrong_weight(tmp_path):
    text = c99.source(random_policy(VECTOR, UNEVEN, (8,)))[0]
    (tmp_path / "main.c").write_text(
        re.sub(r"(policy_weights_1\[.*\n\s*)[^,]+", r"\g<1>2.5f", text)
        + "int main(void) { return policy_self_test() ? 7 : 0; }\n"
    )
    subprocess.run(["gcc", *STRICT, "main.c", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], check=False).returncode == 7


@pytest.mark.parametrize(("stored", "stated"), [(4, 4), (1, None), ("2\n#error", None)])
def test_every_format_states_an_action_repeat(stored, stated, tmp_path):
    policy = random_policy(VECTOR, box([-1], [1]), about={"task": {"action_repeat": stored}})
    assert json.loads(gains.to_json(policy)).get("action_repeat") == stated
    metadata = session_of(policy, tmp_path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata.get("action_repeat", "null")) == stated
    assert re.findall(r"ACTION_REPEAT (\S+)", c99.source(policy)[0]) == [str(stated)] * bool(stated)


def test_the_file_is_its_own_header_and_states_its_true_needs(tmp_path):
    about = {"dt": 0.005, "observation_names": ["tilt", "gyro[0]", "wheel speed"], "action_names": ["motor"]}
    policy = random_policy(VECTOR, box([-1], [1]), (6,), 2, about=about)
    steepest.export(policy, tmp_path / "policy.c")
    (tmp_path / "main.c").write_text(
        '#define POLICY_DECLARATIONS_ONLY\n#include "policy.c"\n#include <stdio.h>\n'
        'int main(void) { printf("%d %d %d %d %g %d %d", POLICY_OBS_TILT, POLICY_OBS_GYRO_0, POLICY_OBS_WHEEL_SPEED,\n'
        "POLICY_ACT_MOTOR, (double)POLICY_PERIOD_SECONDS, POLICY_FLASH_BYTES, (int)sizeof(policy_state)); }\n"
    )
    subprocess.run(["gcc", *STRICT, "-DPOLICY_NO_SELF_TEST", "-c", "policy.c"], cwd=tmp_path, check=True)
    subprocess.run(["gcc", *STRICT, "main.c", "policy.o", "-lm"], cwd=tmp_path, check=True)
    listing = subprocess.check_output(["nm", "-S", tmp_path / "policy.o"], text=True)
    symbols = [line.split() for line in listing.splitlines()]
    flash = sum(int(symbol[1], 16) for symbol in symbols if symbol[-2] == "r")
    printed = subprocess.check_output([tmp_path / "a.out"], text=True)
    assert printed == f"0 1 2 0 0.005 {flash} 20"
    assert "20 of state" in (tmp_path / "policy.c").read_text()
    assert {symbol[1] for symbol in symbols if symbol[0] == "U"} - {"__stack_chk_fail"} == {"tanhf"}
    assert not [symbol for symbol in symbols if symbol[-2] in "bBdD"]


AWKWARD = [
    "*/ #error escaped /*",
    "ends in \\",
    "??/",
    "two\nlines\r#error escaped",
    '"; int x',
    "{{ 7 * 7 }}",
    "a b",
    "a-b",
    "A_B",
    "a_b_8",
    "",
    "12",
    "θ \u202e\x1b[2J\0\ud800",
    "size",
    "x" * 5000,
    "x" * 5001,
]


def test_names_stay_text(tmp_path):
    about = {
        "observation_names": AWKWARD,
        "action_names": AWKWARD[:1],
        "task": {"label": AWKWARD[0]},
        "dt": "1\n#error",
    }
    space = spaces.Box(-1, 1, (len(AWKWARD),))
    policy = random_policy(space, box([-1], [1]), about=about)
    check_agreement(policy, space, samples(space, 3), tmp_path)
    text = (tmp_path / "policy.c").read_text(encoding="ascii")
    assert "#error" not in text
    assert "POLICY_PERIOD" not in text
    indices = dict(re.findall(r"(POLICY_OBS_\w{1,52}) = (\d+)", text))
    assert list(indices.values()) == [str(index) for index in range(len(AWKWARD))]
    assert json.loads(gains.to_json(policy))["x"] == AWKWARD
    assert json.loads(session_of(policy, tmp_path).get_modelmeta().custom_metadata_map["observation_names"]) == AWKWARD
    assert all(line.isprintable() for line in gains.describe(policy))


@pytest.mark.parametrize("history", [1, 3])
def test_json_holds_the_law_in_plant_units(history, tmp_path):
    policy, observations = random_policy(VECTOR, UNEVEN, history=history), samples(VECTOR)
    law = json.loads(steepest.export(policy, tmp_path / "gains.json").read_text())
    assert (law["low"], law["high"]) == ([None, 0, 10, -0.1], [None, None, 30, 0.1])
    assert len(law["x"]) == len(law["K"][0])
    past = [*observations[0], *law.get("resting_u", [])] * (history - 1)
    for x, expected in zip(observations, in_python(policy, observations), strict=True):
        u = np.clip(law["b"] - np.array(law["K"]) @ [*x, *past], UNEVEN.low, UNEVEN.high)
        past = [*x, *u, *past][: len(past)]
        np.testing.assert_allclose(u, expected, atol=2e-5)


def command(*arguments):
    return CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)


def test_the_command_shows_the_gain(tmp_path):
    system = steepest.LinearSystem([[1, 1], [0, 1]], [0, 1], [1, 0], 1, dt=0.1, state_names=["position", "speed"])
    system.lqr().save(tmp_path / "policy.safetensors")
    shown = command("export", tmp_path, tmp_path / "new" / "policy.c").stdout
    assert re.search(r"u = -Kx \+ b.*position +0\.48053.*speed +1\.24962.*b +0\n.*0\.1 s.*flash", shown, re.DOTALL)
    assert (tmp_path / "new" / "policy.c").exists()


def test_a_controller_gives_its_parameters_without_its_function(tmp_path):
    controller = steepest.Controller(lambda p, x, m: (p["kp"] * x[0], m), {"kp": 2.5e4, "ki": [1e-3, 0.1]}, memory=0.0)
    actor = ControllerActor(controller, *layouts(VECTOR, box([-1], [1])))
    steepest.Policy(actor, actor.initial()).save(tmp_path / "policy.safetensors")
    assert "kp = 25000.0" in command("export", tmp_path, tmp_path / "pid.json").stdout
    assert json.loads((tmp_path / "pid.json").read_text()) == {"kp": 2.5e4, "ki": [1e-3, 0.1]}
    for name, words in (("pid.c", "--controller"), ("pid.onnx", r"\.c file")):
        with pytest.raises(steepest.SteepestError, match=words):
            steepest.export(tmp_path, tmp_path / name)


@pytest.mark.parametrize(
    ("policy", "name", "message"),
    [
        (random_policy(VECTOR, UNEVEN), "old.txt", r"must end in \.c"),
        (random_policy(VECTOR, UNEVEN), "run.json", "would destroy"),
        (random_policy(VECTOR, UNEVEN, (4,)), "old.json", "only a linear policy"),
        (random_policy(VECTOR, spaces.Discrete(2)), "old.json", "continuous actions"),
        (random_policy(VECTOR, UNEVEN, gain=np.full(3, 1e300)), "old.c", "not finite"),
        (random_policy(VECTOR, UNEVEN, gain=np.full(3, np.nan)), "old.json", "not finite"),
        (random_policy(VECTOR, spaces.Discrete(2, start=2**24)), "old.onnx", "cannot hold"),
        ("absent", "old.c", "absent"),
        (np.zeros(2), "old.c", "takes a policy"),
    ],
)
def test_a_refusal_names_its_cause_and_loses_nothing(policy, name, message, tmp_path):
    (tmp_path / name).write_text('{"format": "steepest-run"}')
    with pytest.raises(steepest.SteepestError, match=message):
        steepest.export(policy, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"format": "steepest-run"}']
