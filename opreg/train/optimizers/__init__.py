"""Adding a parameter's update to a net."""
