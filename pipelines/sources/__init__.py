"""From the ways in which people hold their photos to one table of images. `read.py` has the steps."""
