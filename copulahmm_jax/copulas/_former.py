"""The former names of copulas' methods, until their callers use the new ones."""

from typing import Any

from copulahmm_jax.parameters.part import Part


def _renamed(name: str) -> Any:
    return property(lambda self: getattr(self, name))


class FormerMethods(Part):
    collapsed = _renamed("is_collapsed")
    draw = _renamed("draw_ranks")
    penalty = _renamed("collapse_penalty")
    rank = _renamed("rank_of_value")
    start = _renamed("with_starts")
    turns = _renamed("conditional_cdfs")
