"""Agents. They know only the Gymnasium interface."""
