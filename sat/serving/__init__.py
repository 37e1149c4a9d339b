"""`sat serve`: models, with their mixins, behind OpenAI's API."""
