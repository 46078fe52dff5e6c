"""What a run keeps on disk: checkpoints, and the work of an unfinished run."""
