"""Decide once, then run: every choice that depends on the task is made here."""
