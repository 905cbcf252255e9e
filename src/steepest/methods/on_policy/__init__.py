"""Policy gradients by the score function, from fresh trajectories."""
