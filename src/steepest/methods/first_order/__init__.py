"""Methods that differentiate the simulator."""
