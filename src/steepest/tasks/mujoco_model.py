"""Loading MuJoCo models, and what their names and numbers say."""

import copy
import logging
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from steepest.errors import SteepestError, import_extra, unknown
from steepest.trees import Array

mujoco: Any = import_extra("mujoco", "MuJoCo", "mujoco")

# MuJoCo's own handler would write MUJOCO_LOG.TXT into the user's working folder.
if mujoco.get_mju_user_warning() is None:
    mujoco.set_mju_user_warning(logging.getLogger("steepest.mujoco").info)


def load_model(source: Any) -> Any:
    """A private model from an MJCF path, MJCF text or an MjModel."""
    if isinstance(source, mujoco.MjModel):
        return copy.copy(source)
    is_text = isinstance(source, str) and source.lstrip().startswith("<")
    if not is_text and not Path(source).is_file():
        raise SteepestError(f"There is no MJCF file {source}.")
    try:
        return mujoco.MjModel.from_xml_string(source) if is_text else mujoco.MjModel.from_xml_path(str(source))
    except ValueError as error:
        raise SteepestError(f"MuJoCo cannot load {'the model' if is_text else source}: {error}") from error


def physical_constants(model: Any) -> list[Any]:
    groups = ("body_", "jnt_", "dof_", "geom_", "actuator_", "tendon_", "sensor_", "qpos")
    arrays = [getattr(model, name) for name in dir(model) if name.startswith(groups)]
    return [*arrays, *(getattr(model.opt, name) for name in ("timestep", "gravity", "wind", "integrator"))]


def control_space(model: Any) -> spaces.Box:
    """The actuators' control ranges. MuJoCo stores "no range" as [0, 0]."""
    if model.nu == 0:
        raise SteepestError("The MuJoCo model has no actuators, so there is nothing to control.")
    low, high = model.actuator_ctrlrange.T
    ranged = low < high
    low, high = np.where(ranged, low, -np.inf), np.where(ranged, high, np.inf)
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))


def sensor_columns(model: Any, names: list[str]) -> tuple[Array, list[str]]:
    """The columns of `sensordata` for the named sensors, in that order, and each column's name."""
    known = [model.sensor(index).name for index in range(model.nsensor)]
    columns, labels = [], []
    for name in names:
        if name not in known:
            raise unknown("sensor", name, known)
        first, width = model.sensor(name).adr[0], model.sensor(name).dim[0]
        columns += range(first, first + width)
        labels += [name] if width == 1 else [f"{name}[{index}]" for index in range(width)]
    return np.array(columns, int), labels
