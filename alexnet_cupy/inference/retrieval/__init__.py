"""Section 6.1: images are alike if their features are near, and short codes make the search quick."""
