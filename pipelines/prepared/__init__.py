"""The files of a prepared set (section 2)."""
