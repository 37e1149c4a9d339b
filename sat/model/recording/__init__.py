"""Records how each module was built and what has changed since, so that a checkpoint can make it again."""
