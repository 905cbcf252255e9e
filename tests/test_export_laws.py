"""Controllers as C, compiled by gcc, against the same laws in Python."""

import collections
import ctypes
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax import lax
from test_export import AWKWARD, NESTED, STRICT, box, command, compiled, in_python, layouts, samples

import steepest
from steepest import Controller, SteepestError
from steepest.policy.actors.controller import ControllerActor

RNG = np.random.default_rng(0)
A, TABLE, KNOTS = 0.3 * RNG.normal(size=(4, 4)), RNG.normal(size=(5, 6)), np.array([-2, -0.5, 0, 1, 2.5])


def free(size, dtype=np.float64):
    return spaces.Box(-np.inf, np.inf, (size,), dtype)


def policy_of(law, params, memory, observation_space, action_space, **about):
    actor = ControllerActor(Controller(law, params, memory), *layouts(observation_space, action_space))
    return steepest.Policy(actor, actor.initial(), about)


def in_c(policy, folder, *flags):
    """The compiled law as a function of a flat observation, just reset; and its source."""
    library, state = compiled(policy, folder, *flags), ctypes.create_string_buffer(b"\xff" * 2**14)
    text = (folder / "policy.c").read_text(encoding="ascii")
    real = np.float64 if "(const double *observation" in text else np.float32
    assert library.policy_self_test() == 0
    library.policy_reset(state)

    def act(observation):
        row, action = np.array(observation, real), np.zeros(policy.actor.actions.size, real)
        library.policy_act(row.ctypes, action.ctypes, state)
        return action

    return act, text


def arithmetic(p, x, m):
    a, b, size = x[0], x[1], abs(x[2]) + 0.1
    unary = "sin cos tanh arctan sinh arcsinh exp expm1 exp2 cbrt sign floor ceil round trunc square sinc signbit"
    return [
        *(getattr(jnp, name)(a) for name in unary.split()),
        *(f(size) for f in (jnp.log, jnp.log10, jnp.log1p, jnp.sqrt, lax.rsqrt, jax.scipy.special.erf)),
        *(
            f(a)
            for f in (jax.nn.sigmoid, jax.nn.softplus, jax.nn.relu, jax.nn.gelu, jax.grad(lambda v: jnp.tanh(v**3)))
        ),
        *(f(a, b) for f in (jnp.arctan2, jnp.hypot, jnp.copysign, jnp.minimum, jnp.logaddexp, jnp.heaviside)),
        *(a % 0.7, a // 0.7, size**b, size**-2, a**5, -a - -p["k"], a / (0 * b + size + 1e-300), 2.0 ** jnp.int32(a)),
        jnp.clip(p["k"] * a, -1, size),
        jnp.select([a > 1, ~(b < 0) & (a != b), (a > 0) ^ (b > 0)], [a, b, size], 7.0),
        jnp.nan_to_num(jnp.sqrt(a)) + jnp.isfinite(jnp.log(b)) + lax.stop_gradient(a),
    ], m


def arrays(p, x, m):
    z, grid = A @ m["state"] + p["L"] * x, jnp.outer(x, x[:3])
    line = jnp.roll(m["line"], 1, axis=0).at[0].set(x[:2])
    return [
        p["K"] @ z,
        *(grid.T @ A, grid.reshape(2, 6)[::-1, 1::2], jnp.einsum("bij,bkj->kbi", *[grid.reshape(2, 2, 3)] * 2)),
        *(
            grid.sum(0),
            grid.max(1),
            x.prod(),
            x.std(),
            jnp.linalg.norm(x),
            grid.argmin(0),
            (x > 0).all(),
            (x > 1).any(),
        ),
        *(jnp.cumsum(grid, 1), lax.cummax(x, reverse=True), jnp.diff(x), jnp.diag(x), jnp.trace(grid), x[:0].sum()),
        *(jnp.pad(grid, ((1, 0), (0, 2))), jnp.tile(x, 2), jnp.stack(jnp.split(x, 2), 1), jnp.cross(x[:3], z[1:])),
        *(line[np.array([4, 2]), np.array([0, 1])], jnp.convolve(line[:, 0], p["K"]), jnp.median(line, 0), x.argsort()),
        jnp.linalg.solve(3 * jnp.eye(4)[::-1] + jnp.tanh(A * x[None]), z),
        jnp.linalg.inv(grid.T @ grid + jnp.eye(3)),
        jnp.polyval(p["K"], x[0]),
    ], {"state": z, "line": line}


def tables(p, x, m):
    i, j, count = (2 * x[0]).astype(int), (4 * x[1]).astype(jnp.int32), m.count.astype(int)
    ring = m.ring.at[count % 5].set(x[0])
    return [
        jnp.interp(x, KNOTS, p["gains"]),
        jnp.searchsorted(KNOTS, x, side="right"),
        jax.scipy.ndimage.map_coordinates(TABLE, [x[0] + 2, x[1] + 2], order=1),
        *(jnp.asarray(TABLE)[i, j], jnp.asarray(TABLE)[:, j], jnp.take(x, i, mode="fill", fill_value=9.0)),
        *(jnp.take_along_axis(jnp.asarray(TABLE), (ring[:, None] > 0) * 3, 1), jnp.roll(x, i), ring[(count - 3) % 5]),
        *(x.at[j].add(1), x.at[jnp.stack([i, i, 1])].max(0.5), x.at[1:3].multiply(x[0]), x.at[j].set(5, mode="clip")),
        *(lax.dynamic_slice(x, [j], [2]), lax.dynamic_update_slice(x, ring[:2], [i])),
        *(
            i // 3,
            lax.rem(i, 3),
            lax.div(i, count % 2),
            abs(i) << 2,
            j >> 1,
            i & 5 | 2,
            -j.astype(jnp.uint8) * 3,
            i == i,
        ),
    ], type(m)((m.count + 1) % 10, ring)


def loops(p, x, m):
    mode = lax.cond(x[0] > 1, lambda: 2.0, lambda: jnp.where(x[0] < -1, 0.0, m[0]))
    halve = jax.vmap(lambda v: lax.while_loop(lambda u: abs(u) > 0.25, lambda u: u / 2, v))
    jax.debug.callback(lambda _: None, x)
    return [
        lax.switch(mode.astype(int), [jnp.sin, lambda v: v, lambda v: v[::-1] * p["k"]], x),
        lax.fori_loop(0, 3, lambda i, v: (v[1], v[0] + x[i], v[2]), (x[0], x[1], 1.0))[0],
        *lax.scan(lambda z, u: (A @ z + u, z[:2]), x, x, reverse=True),
        lax.while_loop(lambda v: v[0] < 3 + x[1], lambda v: v[::-1] + 1, x),
        halve(x),
        m[1] - m[2],
    ], (mode, m[2], m[1])


@pytest.mark.parametrize(
    ("outputs", "params", "memory"),
    [
        (arithmetic, {"k": -1.5, "unused": 1.0}, None),
        (arrays, {"K": A[0], "L": A[1]}, {"state": np.ones(4), "line": np.zeros((5, 2))}),
        (tables, {"gains": TABLE[:, 0]}, collections.namedtuple("Memory", "count ring")(0, np.zeros(5))),
        (loops, {"k": 0.5}, (1, 2.0, 3.0)),
    ],
    ids=["arithmetic", "arrays", "tables", "loops"],
)
def test_operations_mean_in_c_what_they_mean_in_python(outputs, params, memory, tmp_path):
    def law(p, x, m):
        parts, m = outputs(p, x, m)
        return jnp.concatenate([jnp.ravel(part).astype(float) for part in parts]), m

    with jax.enable_x64(True):
        (size,) = jax.eval_shape(law, params, np.ones(4), jax.tree.map(np.float64, memory))[0].shape
    policy = policy_of(law, params, memory, free(4), free(size))
    observations = np.random.default_rng(1).normal(0, 1.3, (60, 4)).astype(np.float32)
    act, _ = in_c(policy, tmp_path, "-O2", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error")
    np.testing.assert_allclose(list(map(act, observations)), in_python(policy, observations), rtol=2e-4, atol=2e-5)


def pid(p, y, memory):
    error = y["wanted"] - y["level"]
    command = p["kp"] * error + memory["integral"] - p["kd"] * (y["level"] - memory["last"])
    integral = memory["integral"] + jnp.where(abs(command) < 0.3, p["ki"] * error, 0)
    return command, {"integral": integral, "last": y["level"]}


def tank(offset):
    return steepest.Plant(
        lambda key: jax.random.normal(key),
        lambda x, u, key: (0.9 * x + u + 0.1, -abs(x), False),
        spaces.Box(-0.3, 0.3, (), np.float64),
        60,
        observe=lambda x, key: {"level": offset + x, "wanted": offset},
        dt=0.02,
    )


START = Controller(pid, {"kp": 0.3, "ki": 0.05, "kd": 0.01}, {"integral": 0.0, "last": 0.0})


def test_a_tuned_pid_closes_the_loop_in_plain_readable_floats(tmp_path):
    run = steepest.train(tank(0.0), policy=START, steps=6000, out=tmp_path / "run")
    act, text = in_c(run.policy, tmp_path, "-O2")
    returns = (steepest.evaluate(each, tank(0.0), 1).mean for each in (run.policy, lambda y: act([*y.values()])[0]))
    assert next(returns) == pytest.approx(next(returns), rel=1e-5)
    assert float(act([1e3, 0])[0]) == pytest.approx(-0.3) and float(act([1e3, 0])[0]) >= -0.3
    assert np.isnan(act([np.nan, 0]))
    assert f"static const float policy_param_kp = {np.float32(run.policy.params['kp'])!s}f;" in text
    assert all(words in text for words in ("PERIOD_SECONDS 0.02f", "state->memory_integral", "[POLICY_OBS_LEVEL]"))
    assert "double" not in text
    subprocess.run(["gcc", *STRICT, "-c", "policy.c"], cwd=tmp_path, check=True)
    assert not re.findall(
        r" [UbBdD] (?!__stack_chk)", subprocess.check_output(["nm", tmp_path / "policy.o"], text=True)
    )
    assert steepest.export(tmp_path / "run", tmp_path / "again.c", controller=START).read_text() == text


def test_the_command_takes_the_law_from_a_file(tmp_path):
    (tmp_path / "law.py").write_text("def law(p, x, m):\n    return p['k'] * m, m + x[0]\n")
    policy_of(print, {"k": 2.0}, 0.0, free(1), free(1)).save(tmp_path / "policy.safetensors")
    shown = command("export", tmp_path, tmp_path / "law.c", "--controller", f"{tmp_path / 'law.py'}:law").stdout
    assert re.search(r"k = 2\.0.*4 of state", shown, re.DOTALL)
    (tmp_path / "main.c").write_text(
        (tmp_path / "law.c").read_text().replace("policy_param_k = 2.0f", "policy_param_k = 2.01f")
        + "int main(void) { return policy_self_test() ? 7 : 0; }\n"
    )
    subprocess.run(["gcc", *STRICT, "main.c", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], check=False).returncode == 7


def test_a_law_takes_and_gives_every_kind_of_space(tmp_path):
    def law(p, y, m):
        bits, arm = y["arm"]
        action = {"mode": -y["mode"], "arm": (1 - bits, p["k"] * arm.T), "gear": y["gear"] / 3, "dials": y.dials + 1}
        return action, m

    policy, observations = policy_of(law, {"k": 0.9}, None, NESTED, NESTED), samples(NESTED, 30)
    act, _ = in_c(policy, tmp_path)
    rows = [spaces.flatten(NESTED, one) for one in observations]
    np.testing.assert_allclose(list(map(act, rows)), in_python(policy, observations), atol=1e-6)
    assert np.isnan(act(0 * rows[0])).all()


@pytest.mark.parametrize(
    ("law", "about", "centre", "spread", "named"),
    [
        (lambda p, x, m: (200 * (101325 - x[0]), m), {}, [101325, 0], 0.005, "x[0]"),
        (lambda p, x, m: (x[1] - x[0], m), {"observed": {"mean": [5.2e6] * 2, "spread": [1, 0]}}, 5.2e6, 1, "x[0]"),
        (lambda p, x, m: (9.19e9 + x[0], m), {}, 0, 1, "'u'"),
    ],
)
def test_offsets_make_a_law_take_doubles(law, about, centre, spread, named, tmp_path):
    policy = policy_of(law, {}, None, free(2), free(1), **about)
    act, text = in_c(policy, tmp_path)
    observations = centre + spread * np.random.default_rng(0).normal(size=(9, 2))
    np.testing.assert_allclose(list(map(act, observations)), in_python(policy, observations), rtol=0, atol=1e-5)
    assert named in re.search("too few digits for .*", text)[0]


def test_a_run_tells_export_of_an_offset_that_two_inputs_share(tmp_path):
    task, start = tank(5.2e6), Controller(pid, START.params, {"integral": 0.0, "last": 5.2e6})
    steepest.train(task, policy=start, steps=6000, out=tmp_path / "run")
    policy = steepest.load(tmp_path / "run", pid)
    act, text = in_c(policy, tmp_path)
    returns = (steepest.evaluate(each, task, 1).mean for each in (policy, lambda y: act([*y.values()])[0]))
    assert next(returns) == pytest.approx(next(returns), rel=1e-6)
    assert "too few digits for 'level'" in text


@pytest.mark.parametrize(
    ("law", "memory"),
    [(lambda p, x, m: (m - 350, m + 1e-5 * abs(x[0])), 350.0), (lambda p, x, m: (x[0] * (m >= 1), m + 0.001), 0.0)],
    ids=["slow integrator", "clock"],
)
def test_memory_that_floats_would_lose_is_kept_in_doubles_behind_a_float_interface(law, memory, tmp_path):
    policy, observations = policy_of(law, {}, memory, free(1), box([-2], [2])), np.ones((1100, 1))
    act, text = in_c(policy, tmp_path)
    np.testing.assert_allclose(list(map(act, observations)), in_python(policy, observations), rtol=1e-6)
    assert "(const float *observation" in text
    assert "double memory;" in text


def test_what_depends_only_on_parameters_is_computed_at_export(tmp_path):
    def law(p, x, m):
        return jnp.linalg.eigvalsh(p["M"] @ p["M"].T) @ x, m

    act, _ = in_c(policy_of(law, {"M": A}, None, free(4), free(1)), tmp_path)
    assert act([1, 1, 1, 1]) == pytest.approx((A**2).sum())


def test_names_stay_text(tmp_path):
    names = [*AWKWARD, "int", "NAN", "v1", "i1"]

    def law(p, x, m):
        return sum(p[name] * m[name] for name in names), {name: 0.5 * m[name] + x[0] for name in names}

    law.__name__ = AWKWARD[0]
    numbers = dict(zip(names, np.arange(len(names)), strict=True))
    act, text = in_c(policy_of(law, numbers, numbers, free(1), free(1), observation_names=AWKWARD[:1]), tmp_path)
    assert act([0]) == sum(number**2 for number in numbers.values())
    assert "#error" not in text


@pytest.mark.parametrize(
    ("law", "words"),
    [
        (lambda p, x, m: (abs(jnp.fft.rfft(x))[0], m), r"`fft`.*test_export_laws\.py:\d+"),
        (lambda p, x, m: (jnp.linalg.eigvalsh(jnp.outer(x, x))[0], m), "`eigh`"),
        (lambda p, x, m: (np.array([x[0]]), m), r"np\.array\(\[x\[0\]\]\).*jnp\.array"),
        (lambda p, x, m: (1.0 if x[0] > 0 else 0.0, m), r"jnp\.where"),
        (lambda p, x, m: (x[0] + RNG.normal(), m), "random numbers"),
    ],
)
def test_what_cannot_be_exported_is_named(law, words, tmp_path):
    with pytest.raises(SteepestError, match=words):
        steepest.export(policy_of(law, {}, None, free(2), free(1)), tmp_path / "law.c")
    assert not list(tmp_path.iterdir())
