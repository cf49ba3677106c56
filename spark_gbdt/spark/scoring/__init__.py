"""Scoring inside the JVM: what a model is sent as, and the functions that it becomes there."""
