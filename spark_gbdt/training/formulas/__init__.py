"""Searches for the derived features that trees cannot find, by short fits on a sample that all workers share."""
