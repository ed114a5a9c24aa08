"""Sizes past which input is refused. docs/data.md lists them for users."""

ROW_WIDTH = 1_000_000  # numbers in one observation or action
CATEGORIES = 10_000  # distinct texts in one column, or distinct discrete actions
CHOICES = 100  # in one multi-discrete action
CANDIDATE_WIDTH = 10_000  # numbers in one candidate's features
ITEMS = 200_000  # in the table of --action-features, which the manifest and the policy carry...
ITEM_NUMBERS = 5_000_000  # ...and the numbers of all their features
NESTING = 16  # lists or maps within each other
PACKED_BYTES = 1 << 30  # one of RLlib's packed cells, once decompressed
LINE_LENGTH = 128 << 20  # characters in one line of text, quoted CSV cell or JSON row
COLUMNS = 100_000  # in a CSV or JSON file
EXPANSION = 500  # decompressed bytes for each compressed byte...
EXPANSION_FREE_BYTES = 256 << 20  # ...once this many have come out
EXACT_INTEGER = 2**53  # float64 cannot tell larger ones apart
KEPT_COLUMNS = 64  # that "*" keeps
KEPT_TEXT = 256  # bytes in a kept cell; a longer one is kept as null
SHIFT = 1000  # rows that a column can be shifted by
REJOINED_ROWS = 20_000_000  # putting them in order takes about 100 bytes a row
