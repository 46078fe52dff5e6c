"""The pruning environment, and the adapters through which models reach it."""
