"""Tables from files as people save them: bytes to a grid of text, and then text to values."""
