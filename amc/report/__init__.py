"""A run's figures: as data, in words, and as a page."""
