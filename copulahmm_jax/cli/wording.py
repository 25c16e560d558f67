"""The library's advice, in terms of the command's options."""

import re

from copulahmm_jax.errors import for_command

_PHRASES = {
    r"use Endpoint\((.+?), after_visit=True\)": r"fit with --after-visit \1",
    r"Give it a time of its own, with .*": "Fit with --at-entry, or with --after-visit.",
    r"Write Endpoint\('(.+?)', emission=Joint\(\{'(.+?)'.*?\}\)\)": (
        r"Fit with --endpoint \1 --at-entry \2"
    ),
    r", as in Panel\.from_frame\(table, id=\.\.\., time=\.\.\.\)": " with --time",
    r"give the endpoint an emission": "name its column with --at-entry",
    r"[Uu]se Rounded(\(\w+\(\)\))?": "fit with --rounded",
    r"[Uu]se ZeroInflated(\(\w+\(\)\))?": "fit with --zero-inflated",
    r'Use how="nearest"': "Fit with --rounded COLUMN=nearest",
    r'Missingness with time="visit"': "--missingness BY:visit",
    r'Use time="linear"': "Use BY:linear",
    r"Put some in a second Joint, under a Product": "Keep some out with --independent",
    r", choose another margin, or give `levels`": ", or choose another margin",
    r"in Categorical\(levels=\[\.\.\.\]\), or make the column an ordered categorical": (
        "with --levels"
    ),
    r", or hold the spread with fixed\(\)": "",
    r", or hold it with fixed\(\)": "",
    r"such as Gamma\(\)": "such as gamma",
    r", or fix or share some parameters": "",
    r"Raise max_iter, or refit its model": "Raise --max-iter",
    r"Try more starts, or fewer states": "Raise --restarts, or lower --states",
    r", give other starting values, or use the default solver": ", or try another --seed",
    r"Go on with fit\(fit\.model, data\)": "Raise --max-iter or --restarts",
    r"Refit with the default solver, as .*": "Lower --tol, or try another --seed.",
    r"\. (Instead, use|Use) method=\"bootstrap\"": "",
    r"pass a model that uses it as `like`": "use the model in Python",
    r"Pass a model with the same modules as `like`": "Use the model in Python",
    r"^The value given for the covariate '(.+?)' \('(.*?)'\)": r"--at \1=\2",
    r"^folds (must be .*?), or a label .* ones": r"--folds \1",
    r"`penalty`": "--penalty",
}


def in_options(message: str) -> str:
    message = for_command(message)
    for phrase, replacement in _PHRASES.items():
        message = re.sub(phrase, replacement, message)
    return message
