"""MuJoCo models, stepped on MuJoCo's own threads."""
