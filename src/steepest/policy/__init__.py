"""Networks, distributions, the normaliser, the policy file and export. Nothing here imports JAX."""
