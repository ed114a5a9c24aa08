"""Sizes past which input is refused. docs/formats.md lists them for users."""

ROW_WIDTH = 1_000_000  # numbers in one observation or action
CATEGORIES = 10_000  # distinct texts in one column, or distinct discrete actions
NESTING = 16  # lists or maps within each other
PACKED_BYTES = 1 << 30  # one of RLlib's packed cells, once decompressed
