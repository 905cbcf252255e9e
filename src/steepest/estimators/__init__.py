"""The mathematics that methods share. It sees arrays, and never an environment."""
