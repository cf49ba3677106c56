"""The `pyspark.ml` stages, and the code that runs a fit and a transform on a cluster."""
