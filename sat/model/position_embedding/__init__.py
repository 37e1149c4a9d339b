"""SwissArmyTransformer's import path for its rotary position embedding."""
