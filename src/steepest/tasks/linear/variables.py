"""Which of the variables in a saved workspace make up the system, and which would change its meaning."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from steepest.core.errors import SteepestError

# By the names that textbooks and toolboxes use: what a variable may be, and the shapes at which it could be that.
# Other shapes are left alone, since a workspace also holds a cart's mass M or a count of steps N.
_MEANINGS = (
    ("[em]_?(mat\\w*|sys|c)?|\\w*mass\\w*|inertia\\w*|descr\\w*", "a mass matrix, which must be named E", "square"),
    ("[nsm]|[qn]_?(xu|ux)|cross\\w*", "a cross term in the cost", "cross"),
    ("\\w*(delays?|dead_?time)\\w*|tau(_?[du])?|t_?d|lag", "a delay", "any"),
    ("a_?(d\\w*|c|cont\\w*|tau|\\d)|phi", "the dynamics in another time base, or of a delayed state", "square"),
    ("b_?(d\\w*|c|cont\\w*|tau|\\d)|gamma", "an input matrix in another time base, or of a disturbance", "rows"),
    ("b_?([wvn]|noise)|[fg]|g_?[wd]|e_?[wd]", "the input matrix of a noise or disturbance", "rows"),
    ("w|q_?[nw]|sigma_?w|\\w*noise\\w*", "the covariance of a noise, which is given as noise_std", "square"),
    ("[th]|f_?s|period|sampl(e|ing)_?(rate|freq\\w*|interval)", "the sample time, which must be named dt", "period"),
)


def may_matter(name: str) -> bool:
    return any(re.fullmatch(pattern, name.lower()) for pattern, *_ in _MEANINGS)


def unused(others: Mapping[str, Any], shape_of_b: tuple[int, ...], has_dt: bool) -> dict[str, str]:
    """Those of a system's other variables that could change what A and B mean, and what each may be."""
    found: dict[str, str] = {}
    states, inputs = shape_of_b
    for name, value in others.items():
        values = np.asarray(value) if isinstance(value, int | float) else value
        if not hasattr(values, "dtype") or values.dtype.kind not in "biuf" or not abs(values).sum():
            continue
        shape = tuple(size for size in values.shape if size != 1)
        fits = {
            "square": shape == (states, states) or (states == 1 and not shape),
            "cross": sorted(shape) == sorted(size for size in (states, inputs) if size != 1),
            "rows": shape[:1] == (states,) or states == 1,
            "period": not shape and not has_dt,
            "any": True,
        }
        for pattern, meaning, where in _MEANINGS:
            if fits[where] and re.fullmatch(pattern, name.lower()):
                found.setdefault(name, meaning)
    return found


def refusal(found: Mapping[str, str], advice: str) -> SteepestError:
    listed = "; ".join(f"{name} may be {meaning}" for name, meaning in found.items())
    return SteepestError(f"Leaving out {', '.join(found)} could change the answer: {listed}. {advice}")
