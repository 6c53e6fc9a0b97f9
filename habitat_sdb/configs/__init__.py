"""Typed schemas, Hydra groups and named experiments."""
