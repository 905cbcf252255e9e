"""Steepest as a guest in a program that uses JAX itself."""

import gc
import os
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

import steepest
from steepest import Plant
from steepest.core import runtime
from steepest.core.program_cache import ProgramCache

UNIT = Box(-1, 1, (1,))


def idle(observation):
    return np.zeros(1)


def live_programs():
    gc.collect()
    with runtime.jax_scope():
        return len(jax.config.jax_default_device.client.live_executables())


def decay(rate):
    return Plant(lambda key: jnp.ones(1), lambda x, u, key: (rate * x + u, -x[0], False), UNIT, 2)


@pytest.mark.parametrize(
    "job",
    [
        lambda index: steepest.evaluate(idle, decay(0.5), 2),
        lambda index, plant=decay(0.5): steepest.evaluate(idle, plant, 2 + index),  # noqa: B008
    ],
    ids=["new plant", "new shapes"],
)
def test_programs_do_not_pile_up(job, monkeypatch):
    monkeypatch.setattr(runtime, "MAX_PROGRAMS", 3)
    traces = []
    hosts = jax.jit(lambda x: traces.append(x) or x + 1)
    hosts(0.0)
    counts = [(job(index), live_programs())[1] for index in range(6)]
    assert 0 < max(counts[3:]) <= max(counts[:3])
    assert hosts(1.0) == 2 and len(traces) == 1


def test_a_plant_goes_with_its_programs(monkeypatch):
    monkeypatch.setattr(runtime, "MAX_PROGRAMS", 1)
    plants = [decay(0.5), decay(0.6)]
    assert [steepest.evaluate(idle, plant, 2).mean for plant in plants] == [-1.5, -1.6]
    first = weakref.ref(plants.pop(0))
    gc.collect()
    assert first() is None


def test_a_program_in_use_outlives_newer_ones(monkeypatch):
    monkeypatch.setattr(runtime, "MAX_PROGRAMS", 2)
    traces = []
    scaled = runtime.jit(static_argnums=0)(lambda by, x: traces.append(by) or by * x)
    with runtime.jax_scope():
        assert [scaled(by, 2.0) for by in (1, 2, 1, 3, 1, 2)] == [2, 4, 2, 6, 2, 4]
    assert traces == [1, 2, 3, 2]


@pytest.mark.parametrize("first", ["host", "steepest"])
@pytest.mark.parametrize("convert", [lambda x: x, float], ids=["compiled", "stepwise"])
def test_a_table_serves_the_host_in_float32_and_steepest_in_float64(first, convert):
    table, order = np.array([1 + 1e-12, 3.0]), np.array([1, 0])
    look_up = jax.jit(lambda x: (table * x)[order][1] + jnp.asarray(table)[0])
    plant = Plant(lambda key: 1.0, lambda x, u, key: (convert(x), look_up(x) - 2, False), UNIT, 1)
    if first == "host":
        look_up(1.0)
    assert steepest.evaluate(idle, plant, 1).mean == pytest.approx(2e-12, rel=1e-3, abs=0)
    hosts = look_up(jnp.ones(2))
    assert hosts.dtype == np.float32 and hosts == 2


def test_the_hosts_arrays_work_on_our_own_device_and_the_host_keeps_its_own():
    gains = jax.device_put(jnp.array([0.5]), jax.devices()[0])
    with runtime.jax_scope():
        ours = runtime.jit()(lambda x: gains * x)(np.ones(1, np.float32))
    assert ours.device.client is not gains.device.client
    assert (ours + gains).tolist() == [1.0]
    assert jnp.ones(1).device == jax.devices()[0]


def filtered(x, u):
    """Float32 code: both the carry and the branches fail on float64 arguments."""
    total, _ = jax.lax.scan(lambda total, part: (total + part, None), jnp.float32(0), jnp.concatenate([x, u]))
    return jax.lax.cond(total > 9, lambda: jnp.zeros(1, jnp.float32), lambda: 0.5 * x + total / 4)


def float32_plant(convert=lambda x: x):
    def step(x, u, key):
        cost = convert(x[0] ** 2)
        return filtered(x, u), -cost, False

    return Plant(lambda key: jnp.ones(1, jnp.float32), step, UNIT, 5)


@pytest.mark.parametrize("host_x64", [False, True])
@pytest.mark.parametrize("convert", [lambda x: x, float], ids=["compiled", "stepwise"])
def test_a_float32_simulator_runs_in_its_own_precision(convert, host_x64):
    plant = float32_plant(convert)
    with jax.enable_x64(host_x64):
        states = steepest.evaluate(idle, plant, 1).trajectories[0].states
    assert plant.traceable == (convert is not float)
    assert states.dtype == np.float32
    assert states[:, 0].tolist() == [0.75**time for time in range(6)]


def test_a_float32_simulator_is_tuned_compiled_as_its_float64_twin_is():
    def tuned(derivative):
        plant = Plant.continuous(lambda key: jnp.ones(1), derivative, lambda x, u: -(x[0] ** 2), UNIT, 9, 0.1)
        law = steepest.Controller(lambda p, x, memory: (-p["k"] * x, memory), {"k": 0.2})
        return steepest.train(plant, steepest.CMA(episodes=1), law, steps=1000)

    narrow, wide = tuned(filtered), tuned(lambda x, u: 0.75 * x + u / 4)
    assert narrow.path == "compiled"
    assert narrow.score == pytest.approx(wide.score, rel=1e-5) and narrow.score != wide.score


def test_the_reason_for_stepping_slowly_is_the_users_own_line(caplog):
    def step(x, u, key):
        x = filtered(x, u)
        return x, 1.0 if x[0] > 0.6 else 0.0, False

    plant = Plant(lambda key: jnp.ones(1), step, UNIT, 3)
    assert steepest.evaluate(idle, plant, 1).mean == 1
    line = step.__code__.co_firstlineno + 2
    assert f"line {line} of test_host_process.py, `return x, 1.0 if x[0] > 0.6" in caplog.text
    assert "TracerBoolConversionError: Attempted boolean conversion" in caplog.text


def test_a_fault_in_float32_code_is_not_hidden_behind_a_complaint_about_float64():
    plant = Plant(lambda key: jnp.ones(1), lambda x, u, key: (filtered(x, u), x.levle, False), UNIT, 3)
    with pytest.raises(AttributeError, match="levle"):
        steepest.evaluate(idle, plant, 1)


GUEST = """
import warnings
warnings.simplefilter("error", UserWarning)
import os, jax, numpy as np
from steepest.core.runtime import jax_scope, jit

before = dict(jax.config.values), os.environ.get("PJRT_NPROC")
with jax_scope():
    assert jit()(lambda x: x + 1)(np.ones(2)).tolist() == [2, 2]
assert (jax.config.values, os.environ.get("PJRT_NPROC")) == before
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
assert jax.jit(lambda x: x * 3)(1.0) == 3
"""


def test_the_cache_on_disk_mends_itself_and_holds_nothing_of_the_hosts(tmp_path):
    def entries():
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        subprocess.run([sys.executable, "-c", GUEST], env=env, check=True)
        return list((tmp_path / "steepest" / "jax").iterdir())

    (entry,) = entries()
    entry.write_bytes(entry.read_bytes()[:100])
    assert entries() == [entry]
    assert ProgramCache(entry.parent).get(entry.name.removesuffix("-cache"))


def test_the_cache_on_disk_drops_what_was_used_longest_ago(tmp_path):
    cache = ProgramCache(tmp_path, limit=1000)
    for index in range(20):
        cache.put(f"p{index}", bytes([index]) * 196)
        os.utime(tmp_path / f"p{index}-cache", (index, index))
        assert cache.get("p0") == bytes(196)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1000
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"p{index}-cache" for index in (0, 17, 18, 19)]


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    cache = ProgramCache(tmp_path / "file" / "jax")
    cache.put("key", b"program")
    assert cache.get("key") is None
