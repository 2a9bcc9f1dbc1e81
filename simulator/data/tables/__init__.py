"""From a CSV, TSV or Parquet file to samples: its cells, what each column holds, and the features."""
