"""Records how each module was built and what has changed since, so that a checkpoint can rebuild it without pickle.

- `arguments` stores a constructor call as JSON.
- `snapshots` describes a module's plain attributes at one moment.
- `attributes` compares snapshots to find what the user changed by hand, and restores that on loading.
"""
