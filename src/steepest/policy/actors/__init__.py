"""What rollouts run: networks, control laws and plain functions."""
