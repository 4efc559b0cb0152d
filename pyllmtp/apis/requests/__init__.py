"""The bodies of each API, and their conversion to one kind of job. Nothing here needs FastAPI."""
