"""Checks for users' own test suites."""

from megac.testing.gradients import check_gradients
from megac.testing.layouts import check_layout

__all__ = ["check_gradients", "check_layout"]
