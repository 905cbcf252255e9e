"""Position servos, and the command that an episode draws."""

import json

import numpy as np
import pytest

import steepest
from steepest import MujocoTask, SteepestError
from steepest.planning.recipe import Recipe
from steepest.planning.start import starting_units
from steepest.tasks.facts import differences
from steepest.tasks.resolve import resolve

ARM = """<mujoco><compiler angle="radian"/><option timestep="0.005" gravity="0 0 0" integrator="implicitfast"/>
  <worldbody><body name="marker" mocap="true"/><body>
    <joint name="a" damping="1"/><geom size="0.1" pos="0.2 0 0"/>
    <body pos="0.4 0 0"><joint name="s" type="slide" axis="1 0 0" damping="1"/><geom size="0.1"/>
      <body pos="0.3 0 0"><joint name="b" type="ball" damping="1"/><geom size="0.1"/></body></body>
  </body></worldbody>
  <tendon><fixed name="t"><joint joint="a" coef="0.02"/></fixed></tendon>
  <actuator>{}</actuator><sensor><jointpos name="angle" joint="a"/></sensor>
  <keyframe><key name="home" qpos="0.7 0.1 0.8 0 0.6 0" {}/></keyframe>
</mujoco>"""
SERVO = '<position joint="a" kp="20" ctrlrange="-3 3"/>'

# A trunk on two stilts, which hinge sideways.
STILTS = """<mujoco><compiler angle="radian"/><option timestep="0.005" integrator="implicitfast"/>
  <default><joint axis="1 0 0" armature="0.01"/><position kp="300" kv="3" ctrlrange="-2 1"/></default>
  <worldbody><geom type="plane" size="9 9 1"/><body pos="0 0 0.42"><freejoint/><geom size="0.1"/>
    <body pos="0 0.1 0"><joint name="l"/><geom type="box" size="0.2 0.02 0.21" pos="0 0 -0.21" mass="0.3"/></body>
    <body pos="0 -0.1 0"><joint name="r"/><geom type="box" size="0.2 0.02 0.21" pos="0 0 -0.21" mass="0.3"/></body>
  </body></worldbody><actuator><position joint="l"/><position joint="r"/></actuator>
</mujoco>"""


def arm(actuators=SERVO, key="", **options):
    usual = {"reward": lambda sim, u: sim.qpos[:, 0], "reset": "home", "dt": 0.02, "horizon": 10}
    return MujocoTask(ARM.format(actuators, key), **usual | options)


def new_policy(task):
    return steepest.Policy(*Recipe(task, steepest.CMA()).start(steepest.Linear())[:2])


def movement(task):
    (episode,) = steepest.evaluate(new_policy(task), task, 1, record=True).trajectories
    return np.ptp(episode.states.qpos, axis=0).max()


@pytest.mark.parametrize(
    ("actuators", "scale"),
    [
        (SERVO, [1]),
        ('<position joint="a" kp="20"/>', [1]),
        ('<position joint="a" kp="20" ctrlrange="0.5 0.8"/>', [0.15]),
        ('<position joint="a" kp="1" gear="-5"/>', [5]),
        ('<position tendon="t" kp="5e4"/>', [0.02]),
        ('<position joint="s" kp="50" ctrlrange="-4 6"/>', [5]),
        ('<general joint="a" gainprm="0.2" biastype="affine" biasprm="3 -20 -1" ctrlrange="0 255"/>', [100]),
        ('<general joint="a" gaintype="affine" gainprm="20 1e-3" biastype="affine" biasprm="0 -20"/>', [1]),
        ('<pid joint="a" kp="20" kv="1"/>', [1, 1]),
        ('<dcmotor joint="a" motorconst="1" resistance="1" input="pos" controller="20 0 1"/>', [1]),
        ('<orientation joint="b" kp="5"/>', None),
        ('<orientation joint="b" kp="5" input="quat"/>', None),
        (f'<motor joint="s" ctrlrange="-7 7"/><orientation joint="b" kp="5"/>{SERVO}', None),
    ],
)
def test_a_new_policy_holds_the_pose_on_a_servo_of_any_form(actuators, scale):
    task = arm(actuators)
    assert movement(task) < 1e-6
    assert scale is None or starting_units(task).scale == pytest.approx(scale, rel=1e-3)


def test_other_actuators_keep_their_units():
    others = '<motor joint="s" ctrlrange="1 7"/><velocity joint="s" kv="1"/><intvelocity joint="s" actrange="-1 1"/>'
    assert starting_units(arm(others, 'ctrl="2 2 2"')) is None
    units = starting_units(arm(others + SERVO))
    np.testing.assert_allclose(units, [[4, 0, 0, 0.7], [3, 1, 1, 1]], rtol=1e-6)


def test_the_resets_own_controls_are_taken_only_if_they_hold_the_pose_better():
    assert starting_units(arm(key='ctrl="-1"')).offset == pytest.approx([0.7])
    loaded = arm(key='ctrl="1.05"')
    loaded.model.jnt_stiffness[0] = 10
    assert starting_units(loaded).offset == pytest.approx([1.05])


def test_the_pose_is_the_mean_of_the_starts_with_no_keyframe():
    task = arm(reset=lambda data, rng: data.qpos.put(0, rng.uniform(-1.1, -0.9)))
    assert starting_units(task).offset == pytest.approx([-1], abs=0.03)
    assert starting_units(arm(SERVO.replace("-3 3", "-1 3"), reset=None)).offset == (0,)


def test_servos_hold_the_pose_through_a_delay_and_an_action_repeat():
    assert movement(arm(delay=3)) < 1e-6
    assert movement(resolve(arm(), {"action_repeat": 2})) < 1e-6


def test_the_scale_shrinks_until_the_robot_survives_but_not_to_avoid_a_goal():
    def strayed(sim):
        return abs(sim.qpos[:, 0] - 0.7) > 0.08

    scales = {
        kind: starting_units(arm(terminated=strayed, termination=kind, horizon=50)).scale[0]
        for kind in ("failure", "neutral", "goal")
    }
    assert 1 / 16 < scales["failure"] == scales["neutral"] < 0.5 * scales["goal"]


@pytest.mark.parametrize("method", ["cma", "ars"])
def test_a_legged_robot_stays_up_as_it_explores(method):
    def fell(sim):
        return sim.qpos[:, 2] < 0.25

    task = MujocoTask(STILTS, reward=lambda sim, u: ~fell(sim), dt=0.02, horizon=50)
    assert max(starting_units(task).scale) < 0.5  # Tipping over counts, although the task never ends.
    rows = []
    steepest.train(task, method=method, steps=4200, validate_every=0, callback=rows.append)
    assert rows[0]["return"] > 40


def test_a_policy_with_its_own_units_reaches_the_bounds_and_is_saved_whole(tmp_path):
    policy = new_policy(task := arm())
    policy = steepest.Policy(policy.actor, policy.weights._replace(params=np.eye(policy.actor.size, dtype="f4")[0]))
    policy.save(tmp_path / "policy")
    inputs = [np.full(task.observations.size, x) for x in (-9, 0, 1, 9)]
    for each in (policy, steepest.load(tmp_path / "policy")):
        np.testing.assert_allclose([each(x)[0] for x in inputs], [-3, 0.7, 1.7, 3], rtol=1e-6)


def test_a_resumed_run_keeps_the_units_that_it_began_with(tmp_path, monkeypatch):
    first = steepest.train(arm(), method="cma", steps=2000, out=tmp_path)
    monkeypatch.setattr(MujocoTask, "servo_units", lambda self, may_play: None)
    assert steepest.resume(tmp_path, arm(), steps=4000).policy.actor == first.policy.actor
    assert json.loads((tmp_path / "run.json").read_text())["recipe"]["units"][0] == pytest.approx([0.7])


RANGES = {"aim": (-2, 2), "place": ([0, 10], [1, 11])}


def aiming(**options):
    return arm(**{"command": RANGES, "reward": lambda sim, u: -abs(sim.qpos[:, 0] - sim.command.aim)} | options)


def commands(task, count=40):
    episodes = steepest.evaluate(lambda x: [0.7], task, count, record=True).trajectories
    assert not any(np.ptp(episode.states.command, axis=0).any() for episode in episodes)
    return np.array([episode.states.command[0] for episode in episodes])


def test_every_function_reads_the_episodes_own_command():
    def reset(data, rng, command):
        data.mocap_pos[0, :2] = command.place

    task = aiming(
        reset=reset,
        observe=lambda sim: {"marker": sim.body("marker").xpos[:, :2], "asked": sim.command},
        reward=lambda sim, u: sim.command["aim"],
        terminated=lambda sim: sim.command.aim > 1,
    )
    assert task.observation_names == ("marker[0]", "marker[1]", "aim", "place[0]", "place[1]")
    result = steepest.evaluate(lambda x: [0.0], task, 300, record=True)  # Enough for slots to be used again.
    seen = np.array([episode.observations[-1] for episode in result.trajectories])
    np.testing.assert_array_equal(seen[:, :2], seen[:, 3:])
    np.testing.assert_array_equal(result.lengths, np.where(seen[:, 2] > 1, 1, 10))
    np.testing.assert_allclose(result.returns, seen[:, 2] * result.lengths)
    np.testing.assert_allclose([seen[:, 2:].min(0), seen[:, 2:].max(0)], [[-2, 0, 10], [2, 1, 11]], atol=0.1)


@pytest.mark.parametrize("observe", [None, ["angle"]])
def test_the_command_ends_an_observation_that_is_no_function(observe):
    task = arm(command=lambda rng: rng.normal(size=2), observe=observe)
    (episode,) = steepest.evaluate(lambda x: [0.0], task, 1, record=True).trajectories
    assert task.observation_names[-2:] == ("command[0]", "command[1]")
    np.testing.assert_array_equal(episode.observations[:, -2:], episode.states.command)
    np.testing.assert_array_equal(commands(task.commanded([3, 4]), 2), [[3, 4]] * 2)


def test_fixing_a_part_leaves_the_rest_and_the_task_alone():
    task = aiming()
    fixed, drawn = commands(task.commanded(aim=2.5)), commands(task)
    assert (fixed[:, 0] == 2.5).all() and drawn[:, 0].std() > 0.5
    np.testing.assert_array_equal(fixed[:, 1:], drawn[:, 1:])
    table = steepest.sweep(lambda x: [0.7], task, "command:aim", [0.7, -1.3], episodes=2)
    assert [row["return"] for row in table.rows] == pytest.approx([0, -20], abs=1e-5)


def test_the_command_is_part_of_the_tasks_identity():
    def facts(task):
        return task.identity()["facts"]

    assert not differences(facts(aiming()), facts(aiming()))
    for other in (aiming(command=RANGES | {"aim": (-2, 3)}), aiming().commanded(aim=1)):
        assert differences(facts(aiming()), facts(other))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: arm(command=[0, 1]), "must be ranges"),
        (lambda: arm(command={"aim": 1}), "must be a range"),
        (lambda: arm(command={"aim": (1, 0)}), "must be a range"),
        (lambda: arm(command=lambda rng: None), "finite numbers"),
        (lambda: arm(command=lambda rng: np.zeros(rng.integers(1, 9))), "shapes of the first"),
        (lambda: aiming(command=None), "needs the MujocoTask's `command`"),
        (lambda: aiming().commanded(aims=1), "Did you mean 'aim'"),
        (lambda: aiming().commanded(place=1), r"has shape \(2,\)"),
        (lambda: arm().commanded(aim=1), "no command to fix"),
    ],
)
def test_mistakes_in_a_command_are_named(make, words):
    with pytest.raises(SteepestError, match=words):
        make()
