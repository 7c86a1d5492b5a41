"""Gradient rules and decompositions, one module for each family of operators."""
