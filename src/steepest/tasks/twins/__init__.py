"""Faster forms of Gymnasium's own tasks."""
