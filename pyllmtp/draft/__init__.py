"""Where drafts come from: the model's MTP head, and lookup in earlier text."""
