import gymnasium
import mujoco
import numpy as np

import steepest
from steepest.tasks.mujoco.timers import untimed


def stepped(model):
    data = mujoco.MjData(model)
    mujoco.mj_step(model, data, 200)
    return data.qpos.copy(), data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration


def test_only_the_timers_change_and_they_come_back():
    model = gymnasium.make("Hopper-v5").unwrapped.model
    with untimed():
        with untimed():
            pass
        quick, unmeasured = stepped(model)
    usual, measured = stepped(model)
    np.testing.assert_array_equal(quick, usual)
    assert unmeasured == 0 < measured


def test_the_hosts_own_timer_keeps_running():
    model, calls = gymnasium.make("Hopper-v5").unwrapped.model, []
    mujoco.set_mjcb_time(lambda: calls.append(1) or 0.0)
    try:
        with untimed():
            stepped(model)
    finally:
        mujoco.set_mjcb_time(None)
    assert calls


def test_rollouts_run_without_timers():
    seen = []

    class Watched(gymnasium.Wrapper):
        def step(self, action):
            result = super().step(action)
            seen.append(self.unwrapped.data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration)
            return result

    def make():
        return Watched(gymnasium.make("InvertedPendulum-v5"))

    steepest.train(make, "ars", steps=8000, workers=1, on_start=lambda *_: seen.clear())  # Not the trials before it.
    assert set(seen) == {0}
