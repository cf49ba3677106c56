"""Finds the tables and files that a DataFrame reads, and holds Delta and Iceberg tables at one version during a fit.

A "source" is the plain dict that describes one such table or set of files in a model's lineage.
"""
