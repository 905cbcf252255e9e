"""`file.py:name` imports what `python file.py` would; and what is nearly a task gets the lines to write."""

import pickle
import re
import sys
import textwrap

import gymnasium
import numpy as np
import pytest
from probes import python

import steepest
from steepest import SteepestError
from steepest.tasks.gym import copying
from steepest.tasks.resolve import import_named, resolve
from steepest.tasks.stored import check_same_task

TASK = """
import gymnasium, numpy as np
{top}

class Scale(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {{}}

    def step(self, action):
        {inside}
        return np.zeros(1, np.float32), float({mass}), True, False, {{}}

def make():
    return gymnasium.wrappers.TimeLimit({made}, 5)
"""
REGISTERED = "gymnasium.register('Scale-v0', 'parts:build', disable_env_checker=True)"
WAYS = {
    "plain": {"top": "import params", "mass": "params.MASS"},
    "from": {"top": "from params import *"},
    "lazy": {"inside": "from params import MASS"},
    "package": {"top": "import os, rig.deep.arm", "mass": "rig.deep.arm.weigh()"},
    "installed": {"inside": "import control as law", "mass": "law.MASS"},
    "by name": {"top": "import importlib", "mass": "importlib.import_module('control').MASS"},
    "added path": {"top": "import sys; sys.path.insert(0, __file__[:-7] + 'lib'); import extra", "mass": "extra.MASS"},
    "entry point": {"top": REGISTERED, "mass": "self.mass", "made": "gymnasium.make('Scale-v0', kind=Scale)"},
}


def project(folder, mass, way="plain"):
    files = dict.fromkeys(("params.py", "control.py", "lib/extra.py", "rig/sizes.py"), f"MASS = {mass}\n") | {
        "task.py": TASK.format(**{"top": "", "inside": "", "mass": "MASS", "made": "Scale()"} | WAYS[way]),
        "rig/__init__.py": "",
        "rig/deep/arm.py": "from ..sizes import MASS\ndef weigh():\n  import params\n  return MASS & params.MASS\n",
        "parts.py": "import params\ndef build(kind):\n    env = kind()\n    env.mass = params.MASS\n    return env\n",
        "numpy/notes.txt": "A mere folder hides no package.",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return f"{folder / 'task.py'}:make"


def weigh(task):
    env = task.make()
    env.reset()
    return env.step(np.zeros(1))[1]


@pytest.fixture(autouse=True)
def host_restored(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    gymnasium.registry.pop("Scale-v0", None)


@pytest.mark.parametrize("way", WAYS)
def test_each_file_gets_its_own_neighbours_and_sees_them_edited(way, tmp_path, monkeypatch):
    for name in ("control", "parts"):
        monkeypatch.setitem(sys.modules, name, sys)  # The host's own.
    path = list(sys.path)
    light, heavy = (resolve(project(tmp_path / name, mass, way)) for name, mass in (("light", 1), ("v1.2 heavy", 9)))
    assert [weigh(light), weigh(heavy), weigh(pickle.loads(copying.dumps(light)))] == [1, 9, 1]
    assert sys.modules["control"] is sys and sys.path[: len(path)] == path
    assert not sys.modules.keys() & {"params", "rig", "extra"}
    identity = light.identity()
    check_same_task(identity, resolve(project(tmp_path / "moved", 1, way)))
    edited = resolve(project(tmp_path / "light", 2, way))
    assert weigh(edited) == 2
    for other in (heavy, edited):
        with pytest.raises(SteepestError, match=r"the file \S+\.py"):
            check_same_task(identity, other)


def test_another_process_gets_the_same_neighbours(tmp_path):
    tasks = [resolve(project(tmp_path / f"{way}{mass}", mass, way)) for way in WAYS for mass in (1, 9)]
    (tmp_path / "tasks").write_bytes(copying.dumps(tasks))
    code = "import pickle; print([t.make().unwrapped.step([0])[1] for t in pickle.load(open('tasks', 'rb'))])"
    finished = python("-c", code, cwd=tmp_path)
    assert finished.stdout.strip() == str([1.0, 9.0] * len(WAYS)), finished.stderr


def test_one_comparison_tells_two_folders_apart_and_refuses_an_edit(tmp_path):
    tasks = [project(tmp_path / name, mass) for name, mass in (("light", 1), ("heavy", 9))]
    job = {"seeds": 1, "steps": 300, "episodes": 2, "workers": 1, "out": tmp_path / "out"}
    assert [row["return"] for row in steepest.compare(tasks, ["cma"], **job).runs] == [1, 9]
    (tmp_path / "heavy" / "params.py").write_text("MASS = 8\n")
    with pytest.raises(SteepestError, match=r"the file params\.py"):
        steepest.compare(tasks, ["cma"], **job)


def test_a_task_reads_its_data_afresh_and_a_controller_shares_its_run(tmp_path):
    name = project(tmp_path, "float(open(__file__[:-9] + 'mass.txt').read())")
    for mass in (3, 4):
        (tmp_path / "mass.txt").write_text(str(mass))
        task = resolve(name)
        assert weigh(task) == mass and type(task.env.unwrapped) is import_named(name.replace(":make", ":Scale"))


def test_a_neighbour_that_only_a_rare_branch_imports_is_compared(tmp_path):
    (tmp_path / "task.py").write_text(
        TASK.format(top="", inside="if action[0] > 9: import prize", mass=0, made="Scale()")
    )
    (tmp_path / "prize.py").write_text("BONUS = 1")
    identity = resolve(f"{tmp_path}/task.py:make").identity()
    (tmp_path / "prize.py").write_text("BONUS = 2")
    with pytest.raises(SteepestError, match=r"prize\.py"):
        check_same_task(identity, resolve(f"{tmp_path}/task.py:make"))


def test_many_runs_of_a_file_leave_no_more_modules(tmp_path):
    name, counts = project(tmp_path, 1), []
    for _ in range(40):
        resolve(name)
        counts.append(len(sys.modules))
    assert counts[-1] == counts[20]


class Boiler:
    def reset(self):
        return 0

    def step(self, action):
        return 0, 0.0, False, {}


@pytest.mark.parametrize("given", [Boiler, Boiler(), lambda: Boiler()])
def test_an_old_environment_gets_the_lines_to_change(given):
    with pytest.raises(SteepestError, match=r"(?s)class Boiler\(gym\.Env\).*reward, done, False"):
        resolve(given)


URDF = """<robot name="arm"><link name="base"/><link name="rod"><inertial><mass value="1"/><origin xyz="0 0 0.2"/>
<inertia ixx="0.1" iyy="0.1" izz="0.1" ixy="0" ixz="0" iyz="0"/></inertial></link>
<joint name="hip" type="continuous"><parent link="base"/><child link="rod"/><axis xyz="0 1 0"/></joint></robot>"""
MJCF = '<mujoco><worldbody><body><joint/><geom size="0.1"/></body></worldbody></mujoco>'


@pytest.mark.parametrize(("name", "text"), [("arm.urdf", URDF), ("arm.xml", MJCF)], ids=["urdf", "mjcf"])
def test_the_lines_given_for_a_robots_model_make_a_task(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(SteepestError, match=r"robot\.py:task") as refusal:
        resolve(tmp_path / name)
    (tmp_path / "robot.py").write_text(textwrap.dedent(str(refusal.value).partition("\n")[2]))
    assert resolve(f"{tmp_path}/robot.py:task").action_space == gymnasium.spaces.Box(-10, 10, (1,))


def test_an_id_of_a_package_that_is_not_imported_is_spelt_out(tmp_path, monkeypatch):
    (tmp_path / "pendula-1.dist-info").mkdir()
    (tmp_path / "pendula-1.dist-info" / "METADATA").write_text("Name: pendula\nRequires-Dist: gymnasium>=1\n")
    (tmp_path / "pendula-1.dist-info" / "RECORD").write_text("pendula.py,,\n")
    entry = "gymnasium.envs.classic_control:PendulumEnv"
    (tmp_path / "pendula.py").write_text(f"import gymnasium\ngymnasium.register('Sca' + 'le-v0', {entry!r})  # 'Scale'")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SteepestError, match="pendula:Scale-v0") as refusal:
        resolve("Scale-v0")
    assert "pendula" not in sys.modules
    assert resolve(re.split(r"\s", str(refusal.value))[-1]).observations.size == 3
    del sys.modules["pendula"]


def test_a_file_that_exits_does_not_end_the_program(tmp_path):
    (tmp_path / "leaves.py").write_text("raise SystemExit(0)")
    with pytest.raises(steepest.SteepestError, match="exit code 0"):
        steepest.train(f"{tmp_path}/leaves.py:task")
