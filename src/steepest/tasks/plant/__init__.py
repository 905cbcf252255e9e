"""Systems given as reset and step functions."""
