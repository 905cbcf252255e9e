"""A `Controller` as C, from its traced computation. Importing these modules imports JAX."""
