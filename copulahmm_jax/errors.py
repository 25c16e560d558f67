"""The two errors that bad input raises."""


class DataError(ValueError):
    """The table cannot be used as it is. The message names the place and the way out."""


class ModelError(ValueError):
    """The model cannot be used as it is. The message names the part and the way out."""
