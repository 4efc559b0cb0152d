"""The replies of each API, whole or as events. Nothing here needs FastAPI."""
