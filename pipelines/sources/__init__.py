"""Turns a folder or an archive of photos, in any common layout, into one table of images. Start at `read.py`."""
