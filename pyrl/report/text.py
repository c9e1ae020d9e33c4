"""Values as a page or a chart shows them."""


def printable(text: str) -> str:
    """A file name may hold control characters and undecodable bytes, which XML and UTF-8 cannot."""
    return "".join(char if char.isprintable() or char == "\n" else "\ufffd" for char in text)


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if round(seconds) < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{:,} h {} min".format(*divmod(round(seconds / 60), 60))
