"""The loop: draft, verify, accept, commit."""
