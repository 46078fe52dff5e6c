"""What a model's outputs mean, and whether the model and its samples fit each other."""

from amc.task.task import Task

__all__ = ["Task"]
