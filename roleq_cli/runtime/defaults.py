"""What `generate` does unless it is told otherwise. This file imports nothing, so that --help can show it."""

DEFAULT_MAX_TOKENS = 512
DEFAULT_TEMPERATURE = 0.7
