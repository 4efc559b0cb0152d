"""How a model's memory is spent: arithmetic on sizes, with no model, device or file."""
