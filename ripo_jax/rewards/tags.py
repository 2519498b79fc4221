"""Reads the tags that the model writes."""


def last(tag: str, text: str) -> str | None:
    """What the last complete `<tag>...</tag>` holds. A regular expression would take quadratic time on open tags."""
    opening = f"<{tag}>"
    closing = f"</{tag}>"
    _, opened, inside = text.rpartition(closing)[0].rpartition(opening)
    return inside.partition(closing)[0].strip() if opened else None
