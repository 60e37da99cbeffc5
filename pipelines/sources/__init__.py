"""One module per layout in which people hold their photos."""
