"""Choose a policy in a search space: probe it, let an agent play, and select the winner."""
