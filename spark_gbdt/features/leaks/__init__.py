"""Finds the columns from which a label, or another target that was given as an array, has been taken."""
