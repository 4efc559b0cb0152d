"""Drafts from the model's MTP head."""
