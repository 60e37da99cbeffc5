"""`prepare`: from a source of photos to a prepared set."""
