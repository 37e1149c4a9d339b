"""SwissArmyTransformer's calls, as adapters over sat's own. Users import them from their original paths."""
