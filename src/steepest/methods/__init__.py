"""Each method is a short recipe over the estimators: a learner (trajectories in) or a search (ask, tell)."""
