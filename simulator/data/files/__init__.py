"""Opening files: text, folders, pictures, tables, and arrays that are too large for memory."""
