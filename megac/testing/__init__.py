"""Checks for users' own test suites."""

from megac.testing.gradients import check_gradients

__all__ = ["check_gradients"]
