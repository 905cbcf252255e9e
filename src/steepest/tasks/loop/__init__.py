"""A feedback loop around a linear plant with dead time."""
