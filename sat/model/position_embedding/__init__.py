"""SwissArmyTransformer's path for its rotary module."""
