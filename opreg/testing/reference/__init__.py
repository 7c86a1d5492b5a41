"""The records of opreg's own operators, one module for each family."""
