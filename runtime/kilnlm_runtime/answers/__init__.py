"""What form an answer takes, and reading it back: stop strings, grammars, reasoning and tool calls."""
