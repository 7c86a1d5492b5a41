"""Workloads, one module for each family of operators."""
