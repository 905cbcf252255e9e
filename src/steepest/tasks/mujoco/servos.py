"""Where a new policy starts on position servos, and how widely it explores.

A servo's control is a set point. The middle of its range is a pose that nobody chose, and noise over the whole range
throws a legged robot on its back. So a network's outputs are measured from the pose at reset, in a unit that the
robot survives. Nothing bounds an output, so the whole range stays within reach.
"""

from typing import Any

import numpy as np

from steepest.core import seeds
from steepest.core.trees import Array
from steepest.policy.spaces import Units
from steepest.tasks.mujoco.model import mujoco

_ANGLES = 2.0 ** -np.arange(0, 4.5, 0.5)  # The units to try, in radians of the joint, from 1 down to 1/16.
_UNTRIED = 0.25
_STARTS, _EPISODES, _SECONDS = 32, 8, 2.0
_NOISE, _HELD = 0.5, 0.06  # About what a learner explores with, in units; and for how many seconds each draw lasts.
_SURVIVES = 0.9  # Of the time that the robot lasts under the least noise, since some fall whatever the servos do.
_TIPPED = np.cos(np.pi / 3)


def set_points(model: Any, lengths: Array) -> Array:
    """The controls at which servos with these `actuator_length`s are at rest; NaN for any other control."""
    controls = np.full((len(lengths), model.nu), np.nan)
    for index, (first, output) in enumerate(zip(model.actuator_ctrladr, model.actuator_outadr, strict=True)):
        kind, inputs = mujoco.mjtGain(model.actuator_gaintype[index]).name, model.actuator_ctrlspec[index]
        length, gain, bias = lengths[:, output], model.actuator_gainprm[index], model.actuator_biasprm[index]
        if kind == "mjGAIN_SO3":
            turn = lengths[:, output : output + 3]
            target = _quaternion(turn) if inputs == int(mujoco.mjtCtrlChart.mjCHART_QUAT) else turn
            controls[:, first : first + target.shape[1]] = target
        elif kind in ("mjGAIN_PID", "mjGAIN_DCMOTOR") and inputs & int(mujoco.mjtCtrlInput.mjINPUT_POS):
            controls[:, first] = length
        elif kind in ("mjGAIN_FIXED", "mjGAIN_AFFINE") and gain[0] and _pulls_back(model, index):
            controls[:, first] = -(bias[0] + bias[1] * length) / (
                gain[0] + (kind == "mjGAIN_AFFINE") * gain[1] * length
            )
    return controls


def servo_controls(model: Any) -> Array:
    return np.isfinite(set_points(model, model.actuator_length0[None])[0])


def servo_units(task: Any, may_play: bool = True) -> Units | None:
    """For a `MujocoTask`, if it has position servos. Its other actuators keep their usual units."""
    if not task.servos.any():
        return None
    middle, half_range = task.actions.units()
    servos, data = task.servos, mujoco.MjData(task.model)
    poses, given = [], []
    for seed in range(_STARTS):
        task.begin(data, seed)
        mujoco.mj_fwdPosition(task.model, data)
        poses.append(set_points(task.model, data.actuator_length[None])[0])
        given.append(np.where(data.ctrl != 0, data.ctrl, poses[-1]))
    per_radian = _per_radian(task.model, data)
    full = np.where(per_radian > 0, per_radian, half_range)  # A servo that only slides has no radian but its range.
    widest = np.where(task.actions.bounded, half_range, np.inf)
    pose, own = (
        np.where(servos, np.clip(np.mean(rows, axis=0), task.actions.low, task.actions.high), middle)
        for rows in (poses, given)
    )

    def scale(angle: float) -> Array:
        return np.where(servos, np.minimum(angle * full, widest), half_range)

    if not may_play:
        return Units.of(own, scale(_UNTRIED))
    trial = _Trial(task)
    # The reset's own controls may bear a load or grip an object. They may also be left over from another pose.
    offset = own if np.allclose(own, pose) else min(own, pose, key=trial.drift)
    enough = _SURVIVES * trial.survival(offset, servos * scale(_ANGLES[-1]))
    survived = (angle for angle in _ANGLES[:-1] if trial.survival(offset, servos * scale(angle)) >= enough)
    return Units.of(offset, scale(next(survived, _ANGLES[-1])))


class _Trial:
    """The first moments of a few episodes, under noise about fixed controls."""

    def __init__(self, task: Any) -> None:
        self._task, self._simulations = task, task.simulations(_EPISODES, threads=1)
        model, steps = task.model, min(int(np.ceil(_SECONDS / task.dt)), task.horizon)
        noise = seeds.generator(0, seeds.Purpose.START).standard_normal((steps, _EPISODES, model.nu))
        self._noise = _NOISE * noise[(np.arange(steps) * min(task.dt / _HELD, 1)).astype(int)]
        is_free = model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)
        is_trunk = is_free & np.isin(model.jnt_bodyid, model.body_rootid[model.jnt_bodyid[~is_free]])
        self._attitudes = model.jnt_qposadr[is_trunk, None] + np.arange(3, 7)

    @np.errstate(all="ignore")
    def survival(self, offset: Array, scale: Array) -> int:
        """How many steps pass, in all, before each episode ends badly, diverges or tips the robot over."""
        task, simulations, everyone = self._task, self._simulations, np.arange(_EPISODES)
        simulations.reset(everyone, everyone.astype(np.uint64))
        self._start, upright = simulations.sim.qpos.copy(), self._up()
        running, steps = np.ones(_EPISODES, bool), 0
        for noise in self._noise:
            step = simulations.step(np.clip(offset + scale * noise, task.actions.low, task.actions.high), running)
            running &= np.isfinite(step.reward) & ~(step.terminated & (task.termination != "goal"))
            running &= ((self._up() * upright).sum(axis=0) > _TIPPED).all(axis=1)
            if not running.any():
                break
            steps += running.sum()
        return steps

    def drift(self, offset: Array) -> float:
        self.survival(offset, 0.0)
        return float(np.abs(self._simulations.sim.qpos - self._start).mean())

    def _up(self) -> Array:
        """The world's z axis as each free trunk sees it: `[3, episodes, trunks]`."""
        w, x, y, z = np.moveaxis(self._simulations.sim.qpos[:, self._attitudes], -1, 0)
        return np.array([2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)])


def _pulls_back(model: Any, index: int) -> bool:
    """Whether an actuator is a spring about its control, directly or through a filter."""
    dynamics = mujoco.mjtDyn(model.actuator_dyntype[index]).name
    is_spring = (
        model.actuator_biastype[index] == int(mujoco.mjtBias.mjBIAS_AFFINE) and model.actuator_biasprm[index, 1] < 0
    )
    return is_spring and dynamics in ("mjDYN_NONE", "mjDYN_FILTER", "mjDYN_FILTEREXACT")


def _per_radian(model: Any, data: Any) -> Array:
    """How far each set point moves as its joints turn by a radian; 0 for one that only slides."""
    moments = np.zeros((model.nout, model.nv))
    mujoco.mju_sparse2dense(moments, data.actuator_moment, data.moment_rownnz, data.moment_rowadr, data.moment_colind)
    turns = model.jnt_type[model.dof_jntid] != int(mujoco.mjtJoint.mjJNT_SLIDE)
    nudge = 1e-3 * np.abs(moments * turns).max(axis=1)
    here, there = set_points(model, data.actuator_length + np.outer([0, 1], nudge))
    return 1e3 * np.abs(there - here)


def _quaternion(turn: Array) -> Array:
    half = np.linalg.norm(turn, axis=1, keepdims=True) / 2
    return np.hstack([np.cos(half), turn / 2 * np.sinc(half / np.pi)])
