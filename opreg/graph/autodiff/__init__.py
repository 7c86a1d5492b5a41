"""Differentiating nets: the backward pass, the table of rules, and each family's derivatives."""
