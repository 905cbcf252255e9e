"""Every flat space and any nesting of them, and the policy file that describes them."""

import json

import numpy as np
import pytest
import safetensors.numpy
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from probes import Probe, same_weights

import steepest
from steepest import SteepestError
from steepest.core import storage
from steepest.policy import normaliser
from steepest.policy.actors.network import Network
from steepest.policy.spaces import Actions, Observations, Space

shapes = st.sampled_from([(), (1,), (3,), (2, 2), (1, 2, 1)])
ranges = st.sampled_from([(-1, 1), (10, 30), (-np.inf, np.inf), (0, np.inf), (-np.inf, -5), (-0.1, 0.3), (2, 2)])
floats = st.sampled_from([np.float16, np.float32, np.float64])
leaves = st.one_of(
    st.builds(lambda span, shape, dtype: spaces.Box(*span, shape, dtype), ranges, shapes, floats),
    st.builds(spaces.Box, st.just(0), st.just(7), shapes, st.sampled_from([np.uint8, np.int64])),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), st.integers(-3, 3)),
    st.just(spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[0, -1], [5, 0]])),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, [2, 2]])),
)
nested = st.recursive(
    leaves,
    lambda parts: st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(st.sampled_from(["b", "a", "a.b"]), parts, min_size=1).map(lambda d: spaces.Dict([*d.items()])),
    ),
    max_leaves=4,
)


def random_policy(observation_space, action_space, hidden=(), history=1):
    observations = Observations(Space.describe(observation_space, "observation"))
    network = Network(observations, Actions(Space.describe(action_space, "action")), hidden, history)
    rng = np.random.default_rng(0)
    weights = network.initial(rng)._replace(params=rng.normal(size=network.size).astype(np.float32))
    return steepest.Policy(network, weights._replace(centre=rng.normal(size=network.input_size)))


@given(nested)
def test_observations_are_laid_out_as_gymnasium_lays_them_out(space):
    space.seed(0)
    layout, observation = Observations(Space.describe(space, "observation")), space.sample()
    flat = layout.flatten(np, observation)
    np.testing.assert_array_equal(flat, spaces.flatten(space, observation))
    np.testing.assert_array_equal(layout.flatten(np, layout.unflatten(np, flat)), flat)


@given(nested)
def test_an_action_survives_its_flat_form(space):
    space.seed(0)
    layout, action = Actions(Space.describe(space, "action")), space.sample()
    again = layout.decode(np, layout.encode(np, action))
    np.testing.assert_array_equal(spaces.flatten(space, again), spaces.flatten(space, action))


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@given(nested, nested, st.sampled_from([(), (3, 2)]), st.integers(1, 3))
def test_a_loaded_policy_acts_legally_and_as_the_saved_one(tmp_path, observations, actions, hidden, history):
    policy = random_policy(observations, actions, hidden, history)
    policy.save(tmp_path / "policy")
    loaded = steepest.load(tmp_path / "policy")
    assert loaded.actor == policy.actor and same_weights(loaded, policy)
    observations.seed(0)
    for _ in range(3):
        observation = observations.sample()
        action = loaded(observation)
        assert actions.contains(action)
        np.testing.assert_equal(action, policy(observation))
    assert actions.contains(loaded.sample(observation, np.random.default_rng(0)))


@given(nested, st.sampled_from([(), (5, 4)]))
def test_a_call_gives_the_action_of_the_rollouts(actions, hidden):
    policy = random_policy(spaces.Box(-1, 1, (3,)), actions, hidden)
    network, rows = policy.actor, np.array([[0.1, -2.0, 40.0], [0.0, 0.5, 1.0]])
    _, expected, _ = network.act(np, network.bind(np, policy.weights), rows, network.blank(np, 2), None)
    for row, flat in zip(rows, expected, strict=True):
        called, rolled = (spaces.flatten(actions, a) for a in (policy(row), network.actions.decode(np, flat)))
        np.testing.assert_allclose(called, rolled, rtol=1e-5, atol=1e-5)


def test_uneven_ranges_are_scaled_once():
    space = spaces.Box(np.float32([-np.inf, 0, 10]), np.float32([np.inf, np.inf, 30]))
    network = random_policy(spaces.Box(-1, 1, (1,)), space).actor
    outputs = np.float32([[0, 0, 0], [0.5, 0.5, 0.5], [-1e6, -1e6, -1e6]])
    np.testing.assert_array_equal(network.legal(np, outputs), [[0, 1, 20], [0.5, 1.5, 25], [-1e6, 0, 10]])


@pytest.mark.parametrize("role", ["observation_space", "action_space"])
@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Text(5), "Text"),
        (spaces.Sequence(spaces.Discrete(2)), "Sequence"),
        (spaces.Dict(a=spaces.Graph(spaces.Discrete(2), None)), "Graph"),
        (spaces.Tuple([spaces.OneOf([spaces.Discrete(2)])]), "OneOf"),
        (spaces.Tuple([]), "0 numbers"),
        (spaces.Discrete(10**12), "1,000,000"),
        (spaces.Box(0, 1, (1001, 1000)), "1,000,000"),
    ],
)
def test_other_spaces_are_refused_by_name(role, space, message):
    env = Probe()
    setattr(env, role, space)
    with pytest.raises(SteepestError, match=message):
        steepest.train(env, "ars")


def test_too_large_a_network_is_refused():
    with pytest.raises(SteepestError, match="the limit is 50,000,000"):
        steepest.train(Probe, "ars", steepest.MLP((10**6, 10**6)))


def test_the_normaliser_keeps_a_small_spread_beside_a_large_mean():
    rows = np.float32([[1e6, 5], [1e6 + 1, 5], [1e6 + 2, 5]]).astype(float)
    moments = normaliser.empty(2)
    for part in (rows[:1], rows[1:]):
        moments = normaliser.merge(np, moments, normaliser.of_rows(np, part, np.ones(len(part), bool)))
    assert np.sqrt(moments.variance[0]) == pytest.approx(0.816497, abs=1e-6)
    policy = random_policy(spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-np.inf, np.inf, (1,)))
    policy = steepest.Policy(
        policy.actor, policy.weights._replace(centre=moments.mean, gain=normaliser.gain(np, moments))
    )
    assert policy([1e6, 5.001]) == pytest.approx(policy([1e6, 5]), abs=0.01)
    assert policy([1e6 + 1, 5]) != pytest.approx(policy([1e6, 5]), abs=0.01)


@pytest.fixture
def saved(tmp_path):
    random_policy(spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,)), (3,)).save(tmp_path / "policy")
    return tmp_path / "policy"


def test_a_file_cut_or_changed_at_any_byte_is_refused_or_unharmed(saved):
    whole, original = saved.read_bytes(), steepest.load(saved)
    for at in range(len(whole)):
        saved.write_bytes(whole[:at])
        with pytest.raises(SteepestError):
            steepest.load(saved)
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            loaded = steepest.load(saved)
        except SteepestError:
            continue
        assert loaded.actor == original.actor and same_weights(loaded, original)


def test_other_kinds_and_newer_versions_are_refused_by_name(saved, monkeypatch):
    header, arrays = storage.read_arrays(saved, "policy")
    storage.write_arrays(saved, "policy", header | {"version": 99}, arrays)
    with pytest.raises(SteepestError, match="policy format 99"):
        steepest.load(saved)
    storage.write_arrays(saved, "checkpoint", {}, arrays)
    with pytest.raises(SteepestError, match="it is a steepest-checkpoint"):
        steepest.load(saved)
    safetensors.numpy.save_file(arrays, saved)
    with pytest.raises(SteepestError, match="not a Steepest policy file"):
        steepest.load(saved)
    with pytest.raises(SteepestError, match="No such file"):
        steepest.load(saved.parent)
    monkeypatch.setattr(storage, "MAX_FILE_BYTES", 10)
    with pytest.raises(SteepestError, match="larger than the limit"):
        steepest.load(saved)


@pytest.mark.parametrize(
    ("part", "field", "value"),
    [
        ("network", "hidden", [10**9, 10**9]),
        ("network", "hidden", [4]),
        ("network", "hidden", "3"),
        ("network", "history", -1),
        ("network", "action_scale", [1, 2]),
        ("observations", "shape", [10**6] * 3),
        ("observations", "kind", "Text"),
        ("actions", "dtype", "object"),
        ("actions", "low", ["5"]),
        ("actions", "high", []),
        ("actions", "children", None),
    ],
)
def test_a_description_that_makes_no_sense_is_refused_despite_its_checksum(saved, part, field, value):
    header, arrays = storage.read_arrays(saved, "policy")
    header = json.loads(json.dumps(header))
    header[part][field] = value
    storage.write_arrays(saved, "policy", header, arrays)
    with pytest.raises(SteepestError):
        steepest.load(saved)


def test_a_policy_refuses_a_value_outside_its_space():
    policy = steepest.train("FrozenLake-v1", "ars", steps=2000, workers=1, env_args={"max_episode_steps": 2}).policy
    with pytest.raises(SteepestError, match=r"Discrete in \[0, 15\]: 99 is not"):
        policy(99)
