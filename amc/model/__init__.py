"""The model to work on: how it is called, traced and checked, and what its outputs mean."""
