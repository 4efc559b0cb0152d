"""What earlier requests have read, kept so that no prompt is read twice."""
