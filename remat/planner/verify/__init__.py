"""Confirming plans with the compiler."""
