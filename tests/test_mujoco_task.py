import signal
import textwrap

import mujoco
import numpy as np
import pytest
from probes import assert_same_run

import steepest
from steepest import MujocoTask, Push, SteepestError
from steepest.tasks.facts import physical_constants
from steepest.tasks.mujoco.model import load_model

# A puck of 2 kg on two frictionless rails, so that Newton's law gives every answer.
PUCK = """<mujoco>
  <option timestep="0.01" gravity="0 0 0"/>
  <worldbody>
    <body name="puck">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="y" type="slide" axis="0 1 0"/>
      <geom name="disc" size="0.1" mass="2"/>
      <site name="imu"/>
    </body>
  </worldbody>
  <actuator><motor name="thrust" joint="x" ctrlrange="-4 4"/></actuator>
  <sensor>
    <jointpos name="place" joint="x"/>
    <velocimeter name="speed" site="imu"/>
    <accelerometer name="acceleration" site="imu"/>
  </sensor>
  <keyframe><key name="away" qpos="3 0"/></keyframe>
</mujoco>"""
FAR_FLOOR = PUCK.replace("<worldbody>", '<worldbody><geom name="floor" type="plane" size="9 9 1" pos="0 0 -1"/>')


def flagged(model, flag):
    return model.replace("<worldbody>", f"<option><flag {flag}/></option><worldbody>")


def puck(model=PUCK, **options):
    return MujocoTask(model, **{"reward": lambda sim, u: sim.joint("x").qvel, "dt": 0.1, "horizon": 5} | options)


def episodes(task, count=1, thrust=2.0):
    return steepest.evaluate(lambda observation: [thrust], task, count, record=True).trajectories


def test_sensors_come_in_the_order_given_and_are_current():
    task = puck(observe=["speed", "place"], reset="away")
    (episode,) = episodes(task)
    assert task.observation_names == ("speed[0]", "speed[1]", "speed[2]", "place")
    np.testing.assert_allclose(episode.observations[:, 0], episode.time)
    np.testing.assert_array_equal(episode.observations[:, 3], episode.states.qpos[:, 0])
    assert episode.observations[0, 3] == 3


def test_an_observation_may_be_named_parts():
    task = puck(observe=lambda sim: {"z": sim.body("puck").xpos, "a": sim.qvel[:, 0]}, reset="away", bias={"z": 1})
    (episode,) = episodes(task)
    assert task.observation_names == ("z[0]", "z[1]", "z[2]", "a")
    np.testing.assert_allclose(episode.observations[:, 3], episode.time)
    assert puck().observation_names == ("x.qpos", "y.qpos", "x.qvel", "y.qvel")


def test_noise_and_bias_reach_the_observation_but_not_the_reward():
    task = puck(observe=["place", "speed"], noise={"place": 0.5}, bias={"speed": 2.0}, horizon=20)
    played = episodes(task, 100, thrust=0.0)
    seen = np.array([episode.observations for episode in played])
    assert seen[..., 0].std(axis=1).mean() == pytest.approx(0.5, rel=0.1)
    assert np.ptp(seen[..., 1:], axis=1).max() == 0
    assert seen[:, 0, 1:].std() == pytest.approx(2, rel=0.15)
    assert not any(episode.rewards.any() for episode in played)


def test_an_action_arrives_after_its_delay():
    np.testing.assert_allclose(episodes(puck(delay=2))[0].rewards, [0, 0, 0.1, 0.2, 0.3])


@pytest.mark.parametrize(("field", "low", "high"), [("mass", 0.5, 1), ("mass:puck", 0.5, 1), ("gain:thrust", 1, 2)])
def test_randomisation_spans_its_range_for_each_episode(field, low, high):
    accelerations = np.array([e.rewards[-1] / 0.5 for e in episodes(puck(randomize={field: (1, 2)}), 200)])
    assert low <= accelerations.min() < 1.05 * low
    assert 0.95 * high < accelerations.max() <= high


def test_named_views_show_each_episodes_own_model():
    ranges = {"mass": (1, 2), "friction": (3, 3)}
    for mass in (lambda sim: sim.body("puck").mass, lambda sim: sim.body("puck").subtreemass):
        momentum = puck(FAR_FLOOR, reward=lambda sim, u, m=mass: m(sim) * sim.joint("x").qvel, randomize=ranges)
        np.testing.assert_allclose([episode.rewards[-1] for episode in episodes(momentum, 5)], 1)
    grip = puck(FAR_FLOOR, reward=lambda sim, u: sim.geom("disc").friction[:, 0], randomize=ranges)
    assert episodes(grip)[0].rewards[0] == 3


def test_a_sweep_scales_the_model():
    table = steepest.sweep(lambda observation: [2.0], puck(), "mass:puck", [0.5, 1, 2], episodes=2)
    assert [row["return"] for row in table.rows] == pytest.approx([3, 1.5, 0.75])


def test_one_push_comes_in_each_interval():
    task = puck(push=Push("puck", 6.0, interval=1.0, duration=0.2), horizon=30)
    for episode in episodes(task, 5, thrust=0.0):
        forces = 2 * np.diff(episode.states.qvel[:, 1]) / 0.1
        assert (abs(forces) > 1e-9).reshape(3, 10).sum(axis=1).tolist() == [2, 2, 2]
        assert abs(forces).max() <= 6


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("reward", lambda sim, u: -np.sum(sim.qpos**2)),
        ("reward", lambda sim, u: sim.qpos[:, 0] - np.sum(u**2)),
        ("reward", lambda sim, u: -float(np.linalg.norm(sim.qvel))),
        ("observe", lambda sim: sim.qvel - sim.qvel.mean()),
        ("observe", lambda sim: [sim.qpos[0], sim.qvel[0, :1]]),
        ("terminated", lambda sim: np.any(abs(sim.qpos) > 1e6)),
        ("terminated", lambda sim: bool(np.any(sim.qpos < -10))),
        ("terminated", lambda sim: (sim.qpos[:, 1] > 5) | (np.linalg.norm(sim.qvel) > 10)),
    ],
)
def test_mixing_simulations_is_caught_at_once(name, function):
    with pytest.raises(SteepestError, match=f"`{name}` mixes up simulations"):
        puck(**{name: function})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"observe": ["sped"]}, "Did you mean 'speed'"),
        ({"observe": ["place"], "noise": {"speed": 1}}, "Unknown observed name"),
        ({"noise": [1, 2]}, "each of the 4 inputs"),
        ({"dt": 0.015}, "whole multiple"),
        ({"delay": 0.02}, "in control steps"),
        ({"reward": lambda sim, u: sim.joint("w").qpos}, "no such joint"),
        ({"reward": lambda sim, u: sim.joint("x").qpos + sim.qvel[:, 0]}, "one value for each"),
        ({"randomize": {"mas": (1, 2)}}, "Did you mean 'mass'"),
        ({"randomize": {"mass": 0.1}}, "must be factors"),
        ({"randomize": {"damping": (1, 2)}}, "'damping' would change nothing"),
        ({"randomize": {"friction": (1, 2)}}, "'friction' would change nothing"),
        ({"randomize": {"mass:world": (1, 2)}}, "world has no mass that moves"),
        ({"reward": lambda sim, u: sim.qfrc_inverse[:, 0]}, "cannot read qfrc_inverse"),
        ({"reward": lambda sim, u: sim.joint("x").qfrc_inverse}, "cannot read qfrc_inverse"),
        ({"reward": lambda sim, u: sim.xpos[:, 1, 0] if sim.time.any() else 0.0}, "xpos only inside an `if`"),
        ({"model": flagged(PUCK, 'sensor="disable"'), "observe": ["place"]}, "reads sensors"),
        ({"push": Push("pock", 1.0)}, "no such body"),
        ({"reset": "home"}, "no such keyframe"),
        ({"model": "absent.xml"}, "no MJCF file"),
        ({"model": PUCK.replace("mass=", "mas=")}, "cannot load"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises(SteepestError, match=words):
        puck(**options)


@pytest.mark.parametrize("name", ["robot.xml", "ROBOT.XML", "robot.mjcf", "my röbot.xml"])
@pytest.mark.parametrize("text", [PUCK, "\ufeff" + PUCK.replace("\n", "\r\n"), '<?xml version="1.0"?>\n' + PUCK])
def test_files_load_as_people_save_them(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert puck(tmp_path / name).identity()["facts"] == puck(text).identity()["facts"] == puck().identity()["facts"]


def test_an_actuator_with_several_controls_names_each():
    task = puck(PUCK.replace('<motor name="thrust" joint="x" ctrlrange="-4 4"/>', '<pid joint="x" kp="1" kv="1"/>'))
    assert task.action_names == tuple(f"actuator0[{index}]" for index in range(task.model.nu))
    assert task.action_space.shape == (task.model.nu,)


UNLIMITED = PUCK.replace(' ctrlrange="-4 4"', "")


def test_a_motor_with_no_range_is_unbounded():
    task = puck(UNLIMITED)
    assert (task.action_space.low[0], task.action_space.high[0]) == (-np.inf, np.inf)
    assert episodes(task, thrust=200.0)[0].rewards[0] == pytest.approx(10)


def scatter(data, rng):
    data.qpos[0] = rng.uniform(-1, 1)


def test_divergence_is_a_named_failure_of_its_own_episode_only(in_empty_folder):
    task = puck(UNLIMITED.replace('mass="2"', 'mass="1e-3"'), reset=scatter, reward=lambda sim, u: -1.0, horizon=3)
    result = steepest.evaluate(lambda x: [1e9 * (x[0] > 0)], task, 300)  # Enough for slots to be used again.
    starts = np.array([np.random.default_rng(seed).uniform(-1, 1) for seed in result.seeds])
    np.testing.assert_array_equal(result.failed, starts > 0)
    np.testing.assert_array_equal(result.returns, np.where(starts > 0, 0, -3))
    assert result.faults[0] == f"episode with seed {result.seeds[result.failed][0]}, step 1: MuJoCo diverged in qacc"
    assert not list(in_empty_folder.iterdir())


def test_running_out_of_memory_does_not_let_a_robot_through_walls():
    walls = '<geom type="box" size=".1 1 1" pos=".3 0 0"/>' * 12
    task = puck(PUCK.replace("<worldbody>", f'<size memory="6K"/><worldbody>{walls}'), horizon=10)
    result = steepest.evaluate(lambda x: [4.0], task, 2)
    assert result.failed.all()
    assert "memory" in result.faults[0]


def test_the_tracked_rate_is_right_from_the_first_step():
    (episode,) = episodes(puck(track=lambda sim: sim.qpos[:, 0], reward=lambda sim, u: sim.rate, reset="away"))
    np.testing.assert_allclose(episode.rewards, np.diff(episode.states.qpos[:, 0]) / 0.1)


def test_threads_and_resuming_change_nothing_with_every_effect_on(tmp_path):
    floor = '<worldbody><geom type="plane" size="9 9 1" pos="0 0 -0.0999"/>'
    model = PUCK.replace("<worldbody>", floor).replace('gravity="0 0 0"', 'gravity="0 0 -1"')
    model = model.replace('<geom name="disc"', '<joint name="z" type="slide" damping="1"/><geom name="disc"')
    task = puck(
        model.replace('qpos="3 0"', 'qpos="3 0 0"'),
        observe=["place", "speed", "acceleration"],
        reward=lambda sim, u: -((sim.qpos[:, 0] - sim.command.aim) ** 2) - 1e-3 * sim.cfrc_ext[:, 1, 5],
        terminated=lambda sim: abs(sim.qpos[:, 0]) > 1.2,
        reset=scatter,
        command={"aim": (-1, 1)},
        randomize=dict.fromkeys(["mass", "friction", "gain", "damping"], (0.5, 1.5)),
        noise=0.01,
        bias=0.01,
        delay=2,
        push=Push("puck", 3.0, 0.5),
        horizon=23,
        dt=0.05,
    )
    options = {"method": steepest.TRPO(batch=256), "policy": steepest.Linear(history=2), "steps": 1100}

    def interrupt(row):
        if row["iteration"] == 2:
            signal.raise_signal(signal.SIGINT)

    whole = steepest.train(task, workers=1, **options)
    assert steepest.train(task, workers=3, out=tmp_path, callback=interrupt, **options).steps < whole.steps
    assert_same_run(steepest.resume(tmp_path, task, workers=2), whole)


@pytest.mark.parametrize("weld", ["", '<equality><weld body1="puck"/></equality>'])
def test_external_forces_are_mujocos_in_the_air_pushed_and_on_the_ground(weld):
    task = MujocoTask(
        f"""<mujoco><option timestep="0.01" integrator="RK4"/><worldbody><geom type="plane" size="9 9 1"/>
        <body name="puck" pos="0 0 0.3"><joint name="z" type="slide"/><geom size="0.1" mass="1"/></body></worldbody>
        <actuator><motor joint="z" ctrlrange="-30 30"/></actuator>{weld}</mujoco>""",
        observe=lambda sim: sim.cfrc_ext[:, 1],
        reward=lambda sim, action: sim.qpos[:, 0],
        refresh=False,
    )
    simulations, data, felt = task.simulations(1, threads=1), mujoco.MjData(task.model), []
    simulations.reset(np.arange(1), np.zeros(1, np.uint64))
    for t in range(60):
        data.ctrl[0] = 30.0 * (t >= 40)
        data.xfrc_applied[1, 2] = simulations.sim.xfrc_applied[0, 1, 2] = float(t == 5)
        felt.append(simulations.step(data.ctrl[None], None).observation[0])
        mujoco.mj_step(task.model, data)
        mujoco.mj_rnePostConstraint(task.model, data)
        np.testing.assert_allclose(felt[-1], data.cfrc_ext[1], atol=1e-9)
    assert np.array(felt)[[0, 5, 30, 59]].any(axis=1).tolist() == [bool(weld), True, True, bool(weld)]


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        *(
            ("<option", f"<option {option}", True)
            for option in ('density="1"', 'viscosity="1"', 'cone="elliptic"', 'iterations="3"', 'impratio="2"')
        ),
        ("<worldbody>", '<option><flag contact="disable"/></option><worldbody>', True),
        ("<actuator>", '<contact><exclude body1="world" body2="puck"/></contact><actuator>', True),
        ('name="disc"', 'name="disc" rgba="1 0 0 1"', False),
        ("<worldbody>", "<worldbody><light/>", False),
    ],
)
def test_the_physical_constants_hold_all_but_appearance(old, new, matters):
    before, after = (physical_constants(load_model(text)) for text in (PUCK, PUCK.replace(old, new)))
    assert matters == any(not np.array_equal(before[name], after[name]) for name in before)


LEG = """<mujoco><option timestep="0.005" integrator="{integrator}"/><worldbody>
  <geom name="floor" type="plane" size="9 9 1"/>
  <body name="hip" pos="0 0 0.29">
    <joint name="x" type="slide" axis="1 0 0"/><joint name="z" type="slide"/><geom size="0.05"/>
    <body name="shin">
      <joint name="knee" axis="0 1 0" stiffness="1" {joint}/>
      <geom name="foot" type="capsule" fromto="0 0 0 0.05 0 -0.27" size="0.03" {foot}/>
    </body>
  </body></worldbody>
  <tendon><fixed name="strap" {tendon}><joint joint="knee" coef="1"/></fixed></tendon>
  <actuator>{actuator}</actuator>{more}
</mujoco>"""


def leg(**parts):
    plain = {"integrator": "Euler", "joint": "", "foot": "", "tendon": "", "more": ""}
    return LEG.format(**plain | {"actuator": '<motor joint="knee"/>'} | parts)


def observed(task, steps=25):
    """The first of two simulations under a swinging control, from the observation at reset onward."""
    simulations = task.simulations(2, threads=1)
    first = simulations.reset(np.arange(2), np.arange(2, dtype=np.uint64))
    later = [simulations.step(np.full((2, task.model.nu), np.cos(t / 3)), None).observation for t in range(steps)]
    return np.array([first, *later])[:, 0]


@pytest.mark.parametrize("integrator", ["Euler", "RK4"])
@pytest.mark.parametrize("refresh", [True, False])
@pytest.mark.parametrize("field", ["subtree_linvel", "subtree_angmom", "cacc", "cfrc_int", "cfrc_ext", "energy"])
def test_fields_filled_on_request_are_mujocos(field, refresh, integrator):
    def observe(sim):
        return [getattr(sim, field), sim.energy[:, 1:] if field == "energy" else getattr(sim.body("shin"), field)]

    text = leg(integrator=integrator)
    task = puck(text, observe=observe, dt=0.02, refresh=refresh, randomize={"mass:shin": (3, 3)})
    model = mujoco.MjModel.from_xml_string(flagged(text, 'energy="enable"'))
    model.body_mass[2] *= 3
    model.body_inertia[2] *= 3
    mujoco.mj_setConst(model, mujoco.MjData(model))
    data, expected = mujoco.MjData(model), []
    for t in range(-1, 25):
        data.ctrl[0] = np.cos(t / 3) * (t >= 0)
        mujoco.mj_step(model, data, 4) if t >= 0 else mujoco.mj_forward(model, data)
        mujoco.mj_rnePostConstraint(model, data)
        if refresh and not field.startswith("c"):  # Forces stay one physics step old, as force sensors do.
            mujoco.mj_step1(model, data)
        mujoco.mj_subtreeVel(model, data)
        expected.append(np.append(getattr(data, field), getattr(data, field)[-1]))
    start = field == "cfrc_ext" and not refresh
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(observed(task)[start:], expected[start:], atol=1e-8)


def test_contact_forces_go_on_exactly_from_a_snapshot():
    task = puck(leg(), observe=lambda sim: [sim.cfrc_ext, sim.cacc, sim.xpos], dt=0.02)
    one, other, action = task.simulations(1, 1), task.simulations(1, 1), np.ones((1, 1))
    one.reset(np.arange(1), np.zeros(1, np.uint64))
    for _ in range(20):
        assert other.restore(0, one.snapshot(0))
        np.testing.assert_array_equal(other.step(action, None).observation, one.step(action, None).observation)


PAIR = '<contact><pair geom1="floor" geom2="foot" friction="{0} {0} 0 0 0"/></contact>'


@pytest.mark.parametrize(
    ("field", "parts"),
    [
        ("damping", {"joint": 'damping="0 {0}"'}),
        ("damping:knee", {"actuator": '<motor joint="knee" damping="{0}"/>'}),
        ("damping", {"actuator": '<motor tendon="strap" damping="0 0 {0}"/>'}),
        ("damping:strap", {"tendon": 'damping="{0} {0}"'}),
        ("frictionloss", {"joint": 'frictionloss="{0}"', "tendon": 'frictionloss="{0}"'}),
        ("friction:foot", {"foot": 'priority="1" friction="{0}"'}),
        ("friction:foot", {"more": PAIR}),
        ("friction", {"more": '<option o_friction="{0} {0}"><flag override="enable"/></option>'}),
        ("gain", {"actuator": '<pid joint="knee" kp="{0}" kv="{0}" ki="{0}"/>'}),
        ("gain", {"actuator": '<muscle joint="knee" lengthrange="-1 1" force="{0}"/>'}),
    ],
)
def test_a_factor_gives_the_model_that_is_written_with_it(field, parts):
    plain, halved = (puck(leg(**parts).format(value), dt=0.02) for value in (0.4, 0.2))
    np.testing.assert_allclose(observed(plain.scaled(field, 0.5)), observed(halved), atol=1e-9)
    assert np.abs(observed(plain) - observed(halved)).max() > 1e-3


@pytest.mark.parametrize(
    ("field", "model", "words"),
    [
        ("damping:x", leg(joint='damping="1"'), "x has no damping"),
        ("damping", flagged(leg(joint='damping="1"'), 'damper="disable"'), "change nothing"),
        ("friction:foot", leg(), 'by 0.5 would change nothing.*priority="1"'),
        ("friction:foot", leg(foot='contype="0" conaffinity="0"'), "change nothing"),
        ("friction", leg(more='<default><geom condim="1"/></default>'), "change nothing"),
        ("gain", leg(more='<option actuatorgroupdisable="0"/>'), "change nothing"),
        ("gain", leg(actuator='<dcmotor name="dc" joint="knee" motorconst="1" resistance="1"/>'), "actuator dc"),
    ],
    ids=lambda value: value[:20],
)
def test_a_sweep_that_would_change_nothing_is_refused(field, model, words):
    with pytest.raises(SteepestError, match=words):
        steepest.sweep(lambda x: [0.0], puck(model), field, [2, 1, 0.5], episodes=1)


@pytest.mark.parametrize("refresh", [True, False])
def test_a_model_that_sleeps_steps_as_in_mujoco(refresh):
    box = '<worldbody><body pos="2 0 0.11"><freejoint/><geom type="box" size=".1 .1 .1"/></body></worldbody>'
    task = puck(flagged(leg(), 'sleep="enable"').replace("<tendon>", box + "<tendon>"), refresh=refresh)
    data = mujoco.MjData(task.model)
    for t in range(25):
        data.ctrl[0] = np.cos(t / 3)
        mujoco.mj_step(task.model, data, 20)
    assert not data.tree_awake[1]
    np.testing.assert_allclose(observed(task)[-1], np.append(data.qpos, data.qvel), atol=1e-9)
    simulations = task.simulations(1, 1)
    assert not simulations.restore(0, simulations.snapshot(0))  # Who sleeps is no part of MuJoCo's state.


def test_a_python_callback_is_refused_by_name():
    mujoco.set_mjcb_passive(lambda model, data: None)
    try:
        with pytest.raises(SteepestError, match="mjcb_passive is set to a Python function"):
            puck()
    finally:
        mujoco.set_mjcb_passive(None)


def test_the_lines_offered_for_a_urdf_give_it_motors(tmp_path):
    inertia = '<inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/></inertial>'
    (path := tmp_path / "arm.urdf").write_text(
        f'<robot name="arm"><link name="base"/><link name="hand">{inertia}</link><joint name="wrist" '
        'type="continuous"><parent link="base"/><child link="hand"/></joint></robot>'
    )
    with pytest.raises(SteepestError, match="no actuators") as caught:
        puck(path)
    lines = "\n".join(line for line in str(caught.value).splitlines() if line.startswith(" "))
    exec(textwrap.dedent(lines).replace("FILE", path.as_posix()), scope := {"mujoco": mujoco})
    task = puck(scope["spec"], reward=lambda sim, u: sim.qvel)
    assert task.action_names == ("wrist",)
    assert episodes(task, thrust=1.0)[0].rewards[-1] == pytest.approx(0.5)
