"""RecurrentNetwork and its gradient, as ordinary operators."""
