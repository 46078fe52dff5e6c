"""The ways to cut a model."""
