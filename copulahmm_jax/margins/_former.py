"""The former members of margins, until their callers use the functions that replace them."""

import importlib
from typing import Any

from copulahmm_jax.parameters.part import Part


def _moved(module: str, name: str) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        function = getattr(importlib.import_module(f"copulahmm_jax.margins.{module}"), name)
        return function(*args, **kwargs)

    return method


def _renamed(name: str) -> Any:
    return property(lambda self: getattr(self, name))


class FormerMethods(Part):
    collapsed = _moved("collapse", "margin_collapsed")
    damping = _moved("scales", "margin_damping")
    estimates = _moved("labels", "margin_estimates")
    faults = _moved("checks", "margin_faults")
    layers = _moved("wrappers", "layers_of")
    location = _moved("scales", "margin_location")
    measures = _moved("labels", "margin_measures")
    penalty = _moved("collapse", "margin_penalty")
    start = _moved("starts", "start_margin")
    working_scale = _moved("scales", "working_scale")
    width_parameter = property(_moved("collapse", "width_parameter"))
    from_uniform = _renamed("quantile")
    interior = _renamed("interior_point")
    read = _renamed("from_panel")
    sides = _renamed("sides_from_panel")
    write = _renamed("to_table")


class FormerFamilyMethods(Part):
    maximise = _moved("m_steps", "maximise_margin")
    sums = _renamed("total_statistics")
