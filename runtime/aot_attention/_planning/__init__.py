"""Planners: pure functions from the signature of a call to a plan, a module a family."""
