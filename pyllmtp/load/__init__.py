"""From files and options to a model in memory: a plan first, then the load."""
