"""Nets as data: building, differentiating and rewriting them. Nothing here runs one."""
