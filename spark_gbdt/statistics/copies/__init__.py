"""Finds the rows that oversampling or a join has copied, and tells them from real clusters."""
