"""A user's names and values as SQL, in which they stay names and values."""

import re
from functools import cache
from itertools import groupby


def identifier(name: str) -> str:
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) and name.lower() not in _keywords():
        return name
    return '"' + name.replace('"', '""') + '"'


def literal(value: bool | int | float | str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return repr(value + 0).removesuffix(".0")  # adding 0 takes the sign from -0.0
    pieces = []
    for is_printable, letters in groupby(value, str.isprintable):
        if is_printable:
            pieces.append("'" + "".join(letters).replace("'", "''") + "'")
        else:  # these would not survive being printed and pasted
            pieces += [f"chr({ord(letter)})" for letter in letters]
    return " || ".join(pieces) or "''"


@cache
def _keywords() -> frozenset[str]:
    import duckdb

    query = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category != 'unreserved'"
    with duckdb.connect() as connection:
        listed = frozenset(word for (word,) in connection.execute(query).fetchall())
    return listed | {"user", "current_user", "session_user", "current_role", "current_schema"}
