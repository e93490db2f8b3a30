"""How many actors a conversion asks for, unless it is told."""

BYTES_WORTH_AN_ACTOR = 256 << 20
BYTES_WORTH_WAITING_FOR = 4 << 30
"""For each such share, an actor is asked for even if the cluster must grow to hold it."""
MOST_ACTORS_UNASKED = 256


def default_actors(read_bytes: int, places: int, *, can_grow: bool) -> int:
    wanted = min(read_bytes // BYTES_WORTH_AN_ACTOR, places)
    if can_grow:
        wanted = max(wanted, min(read_bytes // BYTES_WORTH_WAITING_FOR, MOST_ACTORS_UNASKED))
    return max(wanted, 1)
