"""The views of `show`, each gathered and drawn in one file, and the report that lays them out."""
