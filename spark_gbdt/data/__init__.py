"""Batches to typed columns, category tables, the sketch and the bins."""
