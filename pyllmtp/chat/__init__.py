"""From tokens to the text that the caller sees."""
