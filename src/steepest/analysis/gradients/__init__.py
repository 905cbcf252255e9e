"""How noisy is this gradient? Every estimator, measured at one policy."""
