"""The data loaders, which turn a prepared set into batches."""
