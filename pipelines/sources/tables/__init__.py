"""Labels from a table: its rows, which columns to read, and which image each row means."""
