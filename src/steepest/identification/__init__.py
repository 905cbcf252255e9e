"""From a log of inputs and outputs to a model."""
