"""Learners that replay their experience."""
