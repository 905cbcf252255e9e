"""What every layer shares: errors, arrays, random numbers, files, JAX's settings and the objective."""
