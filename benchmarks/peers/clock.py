"""A peer's time since its process was launched, with the time spent checking it left out."""

import contextlib
import json
import sys
import time


class Clock:
    def __init__(self):
        self.job = json.loads(sys.argv[1])
        self.began, self.curve = self.job["launched"], []

    @property
    def seconds(self):
        return time.time() - self.began

    @contextlib.contextmanager
    def paused(self):
        before = time.time()
        yield
        self.began += time.time() - before

    def note(self, steps, score):
        """Record a check. Returns whether the job is over."""
        self.curve.append([round(self.seconds, 3), int(steps), float(score)])
        return score >= self.job.get("threshold", float("inf")) or self.is_late()

    def is_late(self):
        return self.seconds > self.job.get("cap", float("inf"))

    def report(self, **more):
        reached = self.curve and self.curve[-1][2] >= self.job.get("threshold", float("inf"))
        print(json.dumps({"seconds": self.curve[-1][0] if reached else None, "curve": self.curve, **more}))
