"""What runs on a caller's thread: checking input, and waiting for the engine thread's results."""
