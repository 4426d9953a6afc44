"""Immutable data and pure functions. Imports no other package."""
