"""Other libraries, each run as its own process in its own environment."""
