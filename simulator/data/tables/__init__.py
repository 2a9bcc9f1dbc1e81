"""Tables: from the cells of a CSV, TSV or Parquet file to samples."""
