"""SwissArmyTransformer's functions and classes, built on sat's own. Users import them from their original paths."""
