"""Loading MuJoCo models, and what their names and numbers say."""

import copy
import logging
import os
from pathlib import Path
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from steepest.core.errors import SteepestError, import_extra, unknown
from steepest.core.trees import Array
from steepest.policy.spaces import element_names

mujoco: Any = import_extra("mujoco", "MuJoCo", "mujoco")

# MuJoCo's own handler would write MUJOCO_LOG.TXT into the user's working folder.
if mujoco.get_mju_user_warning() is None:
    mujoco.set_mju_user_warning(logging.getLogger("steepest.mujoco").info)


def load_model(source: Any) -> Any:
    """A private model from an MJCF path, MJCF text, an MjSpec or an MjModel."""
    if isinstance(source, mujoco.MjModel):
        return copy.copy(source)
    if not isinstance(source, str | os.PathLike | mujoco.MjSpec):
        raise SteepestError(f"A MuJoCo model is an MJCF path, MJCF text or an MjModel, not a {type(source).__name__}.")
    is_file = is_path(source)
    if is_file and not Path(source).is_file():
        raise SteepestError(f"There is no MJCF file {source}.")
    try:
        if is_file:
            return mujoco.MjModel.from_xml_path(str(source))
        return mujoco.MjModel.from_xml_string(source) if isinstance(source, str) else cast(Any, source).compile()
    except ValueError as error:
        raise SteepestError(f"MuJoCo cannot load {source if is_file else 'the model'}: {error}") from error


def is_path(source: Any) -> bool:
    return isinstance(source, os.PathLike) or (isinstance(source, str) and "<" not in source)


def python_callbacks() -> list[str]:
    """The physics callbacks that are set to Python functions, which `mujoco.batch` cannot call as it can ctypes'."""
    names = ("act_bias", "act_dyn", "act_gain", "contactfilter", "control", "passive", "sensor")
    found = {f"mjcb_{name}": getattr(mujoco, f"get_mjcb_{name}")() for name in names}
    return [name for name, callback in found.items() if callback and not hasattr(callback, "argtypes")]


def refuse_python_callbacks() -> None:
    for name in python_callbacks():
        raise SteepestError(
            f"{name} is set to a Python function, which MuJoCo's threads cannot call. Clear it with "
            f"mujoco.set_{name}(None), set a C function, or write the task as a Gymnasium environment."
        )


def has_hidden_state(model: Any) -> bool:
    """Whether steps depend on more than `mj_getState` gives: on which bodies sleep, or on IPC's multipliers."""
    flags = mujoco.mjtEnableBit
    return bool(model.opt.enableflags & (int(flags.mjENBL_SLEEP) | int(flags.mjENBL_IPC)) or model.flex_ipc.any())


def is_disabled(model: Any, *features: str) -> bool:
    return any(model.opt.disableflags & int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{name}")) for name in features)


def lookup(owner: Any, kind: str, name: str) -> Any:
    try:
        return getattr(owner, kind)(name)
    except KeyError as error:
        raise SteepestError(f"The MuJoCo model has no such {kind}. {error.args[0]}") from error


def control_space(model: Any) -> spaces.Box:
    """The actuators' control ranges. MuJoCo stores "no range" as [0, 0]."""
    if model.nu == 0:
        kinds = (int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE))
        joints = [model.joint(index).name for index in np.flatnonzero(np.isin(model.jnt_type, kinds))]
        names = [name for name in joints if name] or ["JOINT"]
        raise SteepestError(
            "The MuJoCo model has no actuators, so there is nothing to control. MuJoCo makes none from a URDF. "
            "Add a motor for each driven joint, with its own limits, and pass `spec` as the MujocoTask's model:\n"
            '    spec = mujoco.MjSpec.from_file("FILE")\n'
            f"    for joint in {names}:\n"
            "        spec.add_actuator(name=joint, target=joint, trntype=mujoco.mjtTrn.mjTRN_JOINT, "
            "ctrlrange=[-1, 1])\n"
            f'Or, in MJCF: <actuator><motor joint="{names[0]}" ctrlrange="-1 1"/></actuator>'
        )
    low, high = model.actuator_ctrlrange.T
    ranged = low < high
    low, high = np.where(ranged, low, -np.inf), np.where(ranged, high, np.inf)
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))


def control_names(model: Any) -> tuple[str, ...]:
    """A name for each control. Some actuators take several."""
    return _column_names(model, "actuator", model.actuator_ctrlnum)


def joint_state_names(model: Any) -> tuple[str, ...]:
    """A name for each column of qpos, and then of qvel."""
    positions = _column_names(model, "joint", np.diff(model.jnt_qposadr, append=model.nq), ".qpos")
    return positions + _column_names(model, "joint", np.diff(model.jnt_dofadr, append=model.nv), ".qvel")


def _column_names(model: Any, kind: str, widths: Array, suffix: str = "") -> tuple[str, ...]:
    names = ((getattr(model, kind)(index).name or f"{kind}{index}") + suffix for index in range(len(widths)))
    return tuple(each for name, width in zip(names, widths, strict=True) for each in element_names(name, width))


def sensor_columns(model: Any, names: list[str]) -> tuple[Array, list[str]]:
    """The columns of `sensordata` for the named sensors, in that order, and each column's name."""
    known = [model.sensor(index).name for index in range(model.nsensor)]
    for name in sorted(set(names) - set(known)):
        raise unknown("sensor", name, known)
    sensors = list(map(model.sensor, names))
    columns = [sensor.adr[0] + entry for sensor in sensors for entry in range(sensor.dim[0])]
    return np.array(columns, int), [name for sensor in sensors for name in element_names(sensor.name, sensor.dim[0])]
