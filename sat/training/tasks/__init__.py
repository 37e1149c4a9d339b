"""The built-in supervised tasks: `lm`, `classify` and `mae`. Those that learn from preferences are in `sat.rlhf`."""
