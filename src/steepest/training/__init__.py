"""The one loop that every method runs in: budget, validation and checkpoints."""
