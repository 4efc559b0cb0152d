"""From messages to a prompt, and from tokens to the text and tool calls that the caller sees."""
