"""Methods that fit a model and design for it."""
