"""A file's columns, and the names under which a reader finds them."""

from tiltlab.config.base import Source
from tiltlab.data.files.cells import column_name

GROUPINGS = {"id", "pair_id", "cluster", "domain", "slice", "source", "story", "subject", "object", "opinion"}
"""A column mapped to one of these still goes by its own name too: `cluster` may be the scenario."""


class Header(dict[str, tuple[str, ...]]):
    """Each column's name in the file → its names in a row, of which an unused one has none. It grows as asked."""

    def __init__(self, path: str, source: Source) -> None:
        self.path = path
        self.mapping = {column_name(ours): column_name(theirs) for ours, theirs in source.mapping.items()}
        self.unused = tuple(map(column_name, source.unused))

    def __missing__(self, column: str) -> tuple[str, ...]:
        name = column_name(column)
        keys = [ours for ours, theirs in self.mapping.items() if theirs == name]
        if name not in self.unused and name not in keys and GROUPINGS.issuperset(keys):
            # Another column may have been given its name, and it must still be accounted for.
            keys.append(f"the file's {name}" if name in self.mapping else name)
        self[column] = tuple(keys)
        return self[column]
