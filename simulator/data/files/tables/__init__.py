"""The cells of a CSV, TSV or Parquet file, column by column."""
