"""Images in folders: which are splits, which are classes, and where a table labels them instead."""
