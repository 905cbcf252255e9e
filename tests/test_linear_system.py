"""Linear systems: how they are given, simulated and assessed, and nominal control on them."""

import io
import struct
import types

import control
import numpy as np
import pytest
import scipy.io
import scipy.signal
import scipy.sparse

import steepest
from steepest import LinearSystem, SteepestError
from steepest.policy.actors.base import Weights
from steepest.tasks import lqr
from steepest.tasks.linear import files
from steepest.tasks.policies import network_for
from steepest.tasks.resolve import resolve

A, B = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([[0.0], [1.0]])
PLAIN = {"A": A, "B": B, "Q": np.diag([1.0, 0.0]), "R": np.eye(1), "noise_std": 0.01, "horizon": 10, "x0": [-1.0, 0.0]}
PLAIN["continuous"] = False
TOML = "A = [[1, 1], [0, 1]]\nB = [0, 1]\nQ = [1, 0]\nR = 1\nnoise_std = 0.01\nhorizon = 10\nx0 = [-1, 0]\n"
TOML += "continuous = false\n"


def saved(suffix, content, **options):
    file = io.BytesIO()
    np.savez(file, **content) if suffix == "npz" else scipy.io.savemat(file, content, **options)
    return file.getvalue()


def matlab_object(name, kind):
    """An instance of a class, such as an ss or a string, as MATLAB writes it among a file's variables."""

    def tagged(tag, data):
        return struct.pack("<II", tag, len(data)) + data + bytes(-len(data) % 8)

    def array(klass, *parts):
        return tagged(14, tagged(6, struct.pack("<II", klass, 0)) + b"".join(parts))

    handle = array(13, tagged(5, struct.pack("<2i", 6, 1)), tagged(1, b""), tagged(6, bytes(24)))
    return array(17, *(tagged(1, text.encode()) for text in (name, "MCOS", kind)), handle)


AS_TYPED = {"a": A.astype(int), "b": [0, 1], "q": [1, 0], "r": 1, "Noise_Std": 0.01, "HORIZON": 10.0, "X0": [-1, 0]}
AS_TYPED["Continuous"] = 0
SCRIPT = {"M": 0.5, "m": 0.2, "g": 9.8, "N": 100, "S": np.eye(2), "e": np.array([0.4, 0.3]), "t": np.arange(2000.0)}
FILES = {
    "plain.toml": TOML.encode(),
    "windows.TOML": b"\xef\xbb\xbf" + TOML.replace("\n", "\r\n").encode(),
    "lower.toml": TOML.lower().encode(),
    "full.toml": TOML.replace("[0, 1]\n", "[[0.0], [1]]\nC = [1, 0]\nD = 0\n").replace("R = 1", "R = [[1]]").encode(),
    "plain.npz": saved("npz", PLAIN),
    "typed.npz": saved("npz", AS_TYPED | {"notes": np.array([{}], object)}),
    "plain.mat": saved("mat", PLAIN | {"A": scipy.sparse.csc_matrix(A)}, do_compression=True),
    "typed.mat": saved("mat", AS_TYPED | {"K": np.ones((3, 2000)), "about": {"by": "me"}}),
    "workspace.mat": saved("mat", PLAIN | {"b": 0.3, "r": np.ones(50)}),
    "script.npz": saved("npz", PLAIN | SCRIPT | {"InputDelay": 0, "E": np.zeros((0, 0)), "w": np.array([{}], object)}),
    "objects.mat": saved("mat", PLAIN | SCRIPT | {"E": [0.4j, -0.4j]})
    + matlab_object("sys", "ss")
    + matlab_object("title", "string"),
    "mass.mat": saved(
        "mat", PLAIN | {"E": scipy.sparse.csc_matrix(np.diag([2.0, 4])), "A": [[2, 2], [0, 4]], "B": 4 * B}
    ),
    "mass.toml": (TOML.replace("A = [[1, 1], [0, 1]]", "A = [[1, 2], [0, 1]]") + "E = [[1, 1], [0, 1]]")
    .replace("B = [0, 1]", "B = [1, 1]")
    .encode(),
    "columns.mat": saved("mat", AS_TYPED, oned_as="column", format="4"),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_give_the_same_system(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert resolve(tmp_path / name).identity()["facts"] == resolve("lqr/double-integrator").identity()["facts"]


@pytest.mark.parametrize("suffix", ["npz", "mat"])
@pytest.mark.parametrize("names", [np.array(["tilt", "tilt rate"]), np.array(["tilt", "tilt rate"], object)])
def test_files_carry_names_and_continuous_time(suffix, names, tmp_path):
    content = {"A": [[0, 1], [0, 0]], "B": B, "Q": 1, "R": 1, "Ts": 0.1, "continuous": True, "input_names": "motor"}
    path = tmp_path / f"system.{suffix}"
    path.write_bytes(saved(suffix, content | {"state_names": names if suffix == "mat" else names.astype(str)}))
    system = resolve(path)
    assert (system.observation_names, system.action_names, system.dt) == (("tilt", "tilt rate"), ("motor",), 0.1)
    np.testing.assert_allclose(system.B, [[0.005], [0.1]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", TOML.replace("R = 1\n", "").encode(), "R is missing"),
        ("a.toml", b"", "A is missing"),
        ("a.toml", TOML.replace("horizon", "horizen").encode(), "Did you mean 'horizon'"),
        ("a.toml", (TOML + "a = 1").encode(), "A is given twice"),
        ("a.toml", b"A = [1 1; 0 1]", "line 1"),
        ("a.toml", TOML.encode("utf-16"), "Cannot read it as a .toml file"),
        ("a.npz", FILES["plain.npz"][:300], "Cannot read it as a .npz file"),
        ("a.npz", saved("npz", {"arr_0": A}), "holds arr_0"),
        ("a.npz", saved("npz", PLAIN | {"A": np.array([{}], object)}), "A must be.*pickled"),
        ("a.mat", FILES["plain.mat"][:170], "a.mat: "),
        ("a.mat", b"", "Cannot read it as a .mat file"),
        ("a.mat", b"MATLAB 7.3".ljust(124) + struct.pack("<H", 0x200) + b"IM" + bytes(400), "'-v7'"),
        ("a.mat", b"# Created by Octave 9.2.0\n# name: A\n# type: scalar\n1\n\n" * 5, "Octave's text.*'-v7'"),
        ("a.mat", saved("mat", {}) + matlab_object("plant", "ss"), "holds plant.*ssdata"),
        ("a.mat", saved("mat", PLAIN) + matlab_object("E", "sym"), "E must be.*MATLAB object"),
        ("a.toml", (TOML + "N = [0.1, 0]").encode(), "'N'"),
        ("a.mat", saved("mat", PLAIN | {"B": np.zeros((2, 1001))}), "B must be.*beyond the limit"),
        ("absent.mat", None, "no such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SteepestError, match=message) as caught:
        resolve(tmp_path / name)
    assert name in str(caught.value)


@pytest.fixture(params=["npz", "mat"])
def from_file(request, tmp_path):
    def load(content, **args):
        path = tmp_path / f"system.{request.param}"
        path.write_bytes(saved(request.param, {name: value for name, value in content.items() if value is not None}))
        return resolve(path, args)

    return load


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("E", np.diag([1.0, 0.0])),
        ("E", 2e11),
        ("e", 2 * np.eye(2)),
        ("M", 2 * np.eye(2)),
        ("E_mat", 2 * np.eye(2)),
        ("sys_mass", 2 * np.eye(2)),
        ("N", 0.1 * B),
        ("S", [0.1, 0]),
        ("InputDelay", 2),
        ("tau", 0.3),
        ("Ad", 0.1 * A),
        ("B2", B),
        ("Bw", np.ones((2, 3))),
        ("G", B),
        ("W", np.eye(2)),
        ("h", 0.01),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_variable_that_could_change_the_system_is_refused_until_ignored(name, value, from_file):
    with pytest.raises(SteepestError, match=f"ignore={name}\\."):
        from_file(PLAIN | {name: value})
    assert (
        from_file(PLAIN | {name: value}, ignore=name).identity()["facts"] == LinearSystem(**PLAIN).identity()["facts"]
    )


@pytest.mark.parametrize("key", "AQR")
def test_a_stray_small_letter_is_a_matrix_only_when_named(key, from_file):
    content = PLAIN | {key: None, key.lower(): PLAIN[key]}
    with pytest.raises(SteepestError, match=f"{key} is missing.*{key}={key.lower()}"):
        from_file(content)
    assert from_file(content, **{key: key.lower()}).identity()["facts"] == LinearSystem(**PLAIN).identity()["facts"]


def test_a_file_must_say_its_time_base_and_results_name_it(from_file, tmp_path):
    mass, a, b = np.array([[1, 0.2], [0, 0.05]]), np.array([[0, 1], [3, -0.1]]), B
    sampled = control.c2d(control.ss(np.linalg.solve(mass, a), np.linalg.solve(mass, b), np.eye(2), 0), 0.02)
    unsaid, discrete = {"E": mass, "A": a, "B": b, "Q": 1, "R": 1}, {"Ad": sampled.A, "Bd": sampled.B}
    for system in [
        from_file(unsaid | {"sample_time": 0.02}, continuous=True),
        from_file(unsaid | {"Ts": 0}, dt=0.02),
        from_file(unsaid | {"Ts": 0.02} | discrete),
        from_file(unsaid | {"E": None, "M": mass, "h": 0.02, "continuous": True}, E="M", dt="h"),
    ]:
        np.testing.assert_allclose(system.K, control.dlqr(sampled, np.eye(2), 1)[0])
        assert system.assess(system.K)["time_base"] == "continuous, sampled every 0.02 s, with the mass matrix E"
    assert from_file(PLAIN | {"continuous": None, "Ts": -1}).time_base == "discrete"
    for content, args, message in [
        (unsaid, {}, "continuous or discrete.*dt=SECONDS"),
        (unsaid | {"Ts": 0.02}, {}, "continuous or discrete"),
        (unsaid | {"Ts": 0.02} | discrete, {"continuous": False}, "ignore=Ad,Bd"),
        (unsaid | {"Ts": 0.05} | discrete, {"continuous": True}, "ignore=Ad,Bd"),
        (unsaid | {"Ts": 0}, {"continuous": False}, "contradicts"),
        (PLAIN | {"Ts": 0.1, "dt": 0.2}, {}, "dt is given twice"),
    ]:
        with pytest.raises(SteepestError, match=message):
            from_file(content, **args)
    (tmp_path / "a.toml").write_text(TOML.replace("continuous = false", ""))
    assert resolve(str(tmp_path / "a.toml")).time_base == "discrete"
    (tmp_path / "a.toml").write_text(TOML.replace("continuous = false", "dt = 0.1"))
    with pytest.raises(SteepestError, match="continuous or discrete"):
        resolve(tmp_path / "a.toml")


def test_a_models_mass_matrix_is_used_and_its_delay_refused():
    model = types.SimpleNamespace(A=2 * A, B=2 * B, E=2 * np.eye(2), dt=True)
    np.testing.assert_array_equal(LinearSystem(model, Q=1, R=1).A, A)
    model.input_delay = 3
    with pytest.raises(SteepestError, match="input_delay may be a delay"):
        LinearSystem(model, Q=1, R=1)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.toml").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(SteepestError, match="larger than the limit"):
        resolve(tmp_path / "huge.toml")


def test_task_arguments_replace_what_the_system_says():
    system = resolve("lqr/laplacian", {"horizon": 20, "noise_std": 0.5, "r": 1})
    assert (system.horizon, system.noise_std.tolist(), system.R.tolist()) == (20, [0.5] * 3, np.eye(3).tolist())
    with pytest.raises(SteepestError, match="Did you mean 'noise_std'"):
        resolve("lqr/laplacian", {"noise": 1})
    with pytest.raises(SteepestError, match="Did you mean 'lqr/laplacian'"):
        resolve("lqr/laplace")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": [[1, 1, 0], [0, 1, 0]]}, "A must be square.*2x3"),
        ({"A": [[1, 1], [0]]}, "rows of A"),
        ({"A": [[1, np.nan], [0, 1]]}, "A must hold finite"),
        ({"A": A * 1j}, "A must be a real"),
        ({"A": np.broadcast_to(0.0, (10**6, 10**6))}, "A is too large"),
        ({"B": [0, 1, 0]}, "B must have a row for each of A's 2 states"),
        ({"B": np.ones((3, 2))}, "transposed"),
        ({"B": [1, 0]}, "not stabilisable"),
        ({"Q": [1, 1, 1]}, "Q must be 2x2"),
        ({"Q": [[1, 2], [2, 1]]}, "Q must be positive semidefinite.*-1"),
        ({"Q": [1e8, -1e-3]}, "Q must be positive semidefinite"),
        ({"Q": [[1, 1], [0, 1]]}, "Q must be symmetric"),
        ({"Q": [0, 1]}, "Q puts no cost"),
        ({"Q": 0}, "Q is zero"),
        ({"R": 0}, "R must be positive definite"),
        ({"R": "1"}, "R must be a real number"),
        ({"x0": [1, 2, 3]}, "x0 must be"),
        ({"noise_std": -1}, "noise_std is a standard deviation"),
        ({"noise_std": 0, "x0": 0}, "never leaves the origin"),
        ({"horizon": 2.5}, "horizon must be a whole number"),
        ({"continuous": True}, "needs a sample time"),
        ({"dt": 0}, "give continuous=True"),
        ({"continuous": "no"}, "true or false"),
        ({"continuous": True, "dt": 1e3}, "Shorten dt"),
        ({"state_names": ["one"]}, "state_names must be a list of 2"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(SteepestError, match=message):
        LinearSystem(**PLAIN | changes)


def test_state_space_models_are_sampled_as_python_control_does():
    matrices = ([[0, 1], [2, -0.3]], [[0], [1.5]], [[1, 0]], [[0]])
    model = control.ss(*matrices, states=["angle", "rate"], inputs=["torque"])
    sampled = control.c2d(model, 0.05)
    systems = [
        LinearSystem(*matrices[:2], 1, 2, dt=0.05, continuous=True),
        LinearSystem(model, Q=1, R=2, dt=0.05),
        LinearSystem.from_state_space(sampled, 1, 2),
        LinearSystem.from_state_space(control.ss(*matrices, None), 1, 2, dt=0.05, continuous=True),
        LinearSystem.from_state_space(control.ss(sampled.A, sampled.B, sampled.C, 0, True), 1, 2, dt=0.05),
        LinearSystem.from_state_space(scipy.signal.StateSpace(*matrices), 1, 2, dt=0.05),
        LinearSystem.from_state_space(scipy.signal.StateSpace(*matrices).to_discrete(0.05), 1, 2),
    ]
    for system in systems:
        np.testing.assert_allclose(system.K, control.dlqr(sampled, np.eye(2), 2)[0])
        assert system.dt == 0.05
    assert (systems[1].observation_names, systems[1].action_names) == (("angle", "rate"), ("torque",))
    for given, options, message in [
        (model, {}, "needs a sample time"),
        (control.ss(*matrices, None), {"dt": 0.05}, "continuous or discrete"),
        (scipy.signal.StateSpace(*matrices), {"continuous": False}, "is continuous"),
        (sampled, {"dt": 0.1}, "already sampled"),
        (sampled, {"continuous": True}, "is discrete"),
        (model, {"continuous": False}, "is continuous"),
        (control.tf([1], [1, 1]), {}, "state-space form"),
    ]:
        with pytest.raises(SteepestError, match=message):
            LinearSystem.from_state_space(given, 1, 2, **options)


def test_the_default_horizon_lets_a_slow_loop_settle():
    system = LinearSystem([[0, 1], [0, 0]], [0, 1], 1, 1, dt=0.01, continuous=True)
    assert system.assess(system.best_static_gain)["excess_long_run_cost"] < 0.01


def policy_on(system, shape, seed=0):
    """Near the Riccati gain, with small weights on whatever else it has."""
    network, rng = network_for(shape, system), np.random.default_rng(seed)
    params = rng.normal(0, 0.05, network.size)
    params[: system.K.size] -= (system.K.T / network.action_units.scale).ravel()
    size = network.input_size
    return steepest.Policy(network, Weights(params.astype(np.float32), np.zeros(size), np.ones(size), np.ones(1)))


@pytest.mark.parametrize("history", [1, 2, 3])
def test_rollouts_average_to_the_exact_episode_cost(history):
    system = LinearSystem(A, B, [[2, 0.5], [0.5, 1]], 0.7, [0.3, 0.1], 6, [1, -2], x0_std=[0.5, 0.2])
    policy = policy_on(system, steepest.Linear(history))
    costs, facts = -steepest.evaluate(policy, system, episodes=4000).returns, system.assess(policy)
    assert facts["exact"] and facts["stable"]
    assert abs(costs.mean() - facts["episode_cost"]) < 4 * costs.std() / np.sqrt(len(costs))


def test_an_episode_does_not_depend_on_its_neighbours():
    system, actions = resolve("lqr/laplacian"), np.random.default_rng(0).normal(size=(9, 3))
    together, alone = system.simulations(9, 1), system.simulations(1, 1)
    together.reset(np.arange(9), np.arange(9, dtype=np.uint64))
    alone.reset(np.arange(1), np.array([5], np.uint64))
    for _ in range(3):
        ours, theirs = together.step(actions, None), alone.step(actions[5:6], None)
        assert (*ours.observation[5], ours.reward[5]) == (*theirs.observation[0], theirs.reward[0])


def test_unstable_rollouts_stay_finite_and_rank_by_how_fast_they_diverge():
    system = LinearSystem(3, 1, 1, 1, 0.1, 1000)
    returns = [steepest.evaluate(gain, system, episodes=4).returns.mean() for gain in (-1e3, 0.0, 1.5, 2.5)]
    assert np.isfinite(np.square(returns)).all()
    assert returns == sorted(set(returns))
    facts = system.assess(0.0)
    assert (facts["stable"], facts["long_run_cost"], facts["excess_episode_cost"]) == (False, np.inf, np.inf)
    assert facts["spectral_radius"] == pytest.approx(3)


def test_a_law_that_is_not_a_matrix_is_assessed_by_simulation():
    system = resolve("lqr/double-integrator")
    for factor, stable in ((0.8, True), (-0.01, False), (0.0, False)):
        gain = factor * system.K
        network = network_for(steepest.MLP((1,)), system)
        params = np.append(-1e-3 * gain, 1e3 / network.action_units.scale[0]).astype(np.float32)
        nearly_linear = steepest.Policy(network, Weights(params, np.zeros(2), np.ones(2), np.ones(1)))
        simulated, exact = system.assess(nearly_linear), system.assess(gain)
        assert (simulated["exact"], simulated["stable"], exact["stable"]) == (False, stable, stable)
        for name in ("excess_episode_cost", "excess_long_run_cost"):
            assert simulated[name] == pytest.approx(exact[name], rel=0.15)


def test_a_controller_is_assessed_like_its_gain():
    system = LinearSystem(1.1, 1, 1, 1, horizon=5, x0=2)
    facts = system.assess(steepest.Controller(lambda p, x, memory: (-p["k"] * x, memory), {"k": 0.4}))
    assert facts["stable"]
    assert facts["excess_episode_cost"] == pytest.approx(system.assess(0.4)["excess_episode_cost"], rel=1e-5)


def test_nominal_control_needs_one_rollout_on_the_double_integrator():
    system = resolve("lqr/double-integrator")
    runs = [steepest.train(system, "nominal", steps=10, seed=seed) for seed in range(15)]
    assert {run.steps for run in runs} == {10}
    assert 0 < np.median([run.facts["excess_episode_cost"] for run in runs]) < 1e-4
    assert not runs[0].policy.gain()[1].any()


def test_nominal_control_is_stable_and_near_the_riccati_gain_on_the_laplacian():
    system = resolve("lqr/laplacian")
    runs = [steepest.train(system, "nominal", steps=5000, seed=seed, validate_every=0) for seed in range(3)]
    assert all(0 < run.facts["excess_long_run_cost"] < 0.02 for run in runs)


def test_nominal_control_learns_from_rollouts_that_diverge():
    system = LinearSystem([[3, 1], [0, 2]], B, 1, 1, 0.1, 200)
    assert steepest.train(system, "nominal", steps=1000).facts["excess_long_run_cost"] < 0.01


def test_nominal_control_handles_a_hundred_states():
    rng = np.random.default_rng(0)
    system = LinearSystem(rng.normal(size=(100, 100)) / 10, rng.normal(size=(100, 20)) / 10, 1, 1, 0.01, 30)
    facts = steepest.train(system, "nominal", steps=720, validate_every=0).facts
    assert 0 <= facts["excess_episode_cost"] < 0.01
    assert facts["episode_cost"] > lqr.least_episode_cost(system.problem)


def test_nominal_control_resumes_exactly(tmp_path):
    whole = steepest.train("lqr/double-integrator", "nominal", steps=150, validate_every=0)
    steepest.train("lqr/double-integrator", "nominal", steps=70, out=tmp_path / "run", validate_every=0)
    resumed = steepest.resume(tmp_path / "run", steps=150)
    np.testing.assert_array_equal(resumed.last_policy.gain()[0], whole.last_policy.gain()[0])


@pytest.mark.parametrize(
    ("task", "policy", "message"),
    [
        ("FrozenLake-v1", None, "needs a linear system.*FrozenLake-v1"),
        ("lqr/laplacian", "mlp", "cannot train this policy"),
        ("lqr/laplacian", steepest.Linear(history=2), "cannot train this policy"),
    ],
)
def test_nominal_control_refuses_what_it_cannot_do(task, policy, message, tmp_path):
    with pytest.raises(SteepestError, match=message):
        steepest.train(task, "nominal", policy, workers=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
