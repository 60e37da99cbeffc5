"""A trained network at test time (section 6)."""
