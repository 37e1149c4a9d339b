"""What a run writes down: its checkpoints, figures and logs."""
