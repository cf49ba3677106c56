"""Direct read: workers read the Parquet files of a plain scan themselves, and no row passes through the JVM."""
