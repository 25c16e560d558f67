"""The library's advice, in terms of the command's options."""

import re
import shlex

_PHRASES = {
    r"use Endpoint\((.+?), after_visit=True\)": r"fit with --after-visit \1",
    r"leave out after_visit=True for": "leave out --after-visit",
    r"Give it a time of its own, with .*": "Fit with --at-entry, or with --after-visit.",
    r"Write Censored\(ZeroInflated.*? there": "Leave out --at-entry gap",
    r"Wrap each margin of the column, as in Censored\(Exponential\(\), '(.+?)'\)": (
        r"Fit with --right-censored COLUMN=\1"
    ),
    r", in a Joint of its own": " and --independent COLUMN",
    r"pass censored=False( to Panel.from_frame)?": "give --censored ''",
    r"pass censored='(.+?)' to Panel.from_frame": r"give --censored \1",
    r"Add the endpoint, as in HMM\(\.\.\., endpoints=\['(.+?)'\]\)": r"Fit with --endpoint \1",
    r"Write Endpoint\('(.+?)', emission=Joint\(\{'(.+?)'.*?\}\)\)": (
        r"Fit with --endpoint \1 --at-entry \2"
    ),
    r", as in Panel\.from_frame\(table, id=\.\.\., time=\.\.\.\)": " with --time",
    r"; for years, \(dates - .*?365\.25\)": "",
    r", as in table\.loc\[.*\] = None|, or write it as table\[.*?\.isna\(\)": "",
    r", as in table\[table\[.*?!= 1\]": (
        ": remove them from the file or, with --death, give --censored ''"
    ),
    r"(?<=so that )follow_up\(\)": "--end",
    r"to episodes\(\) or follow_up\(\), and use the endpoint 'died'": (
        "to episodes, or to fit if the rows are visits"
    ),
    r"Add a margin for 'gap'": "Add --margin gap=weibull",
    r"transitions=ContinuousTime\(\)|(?<=leave out )ContinuousTime|(?<=Under )ContinuousTime": (
        "--continuous-time"
    ),
    r"give the endpoint an emission": "name its column with --at-entry",
    r"[Uu]se Rounded(\(\w+\(\)\))?": "fit with --rounded",
    r"[Uu]se ZeroInflated(\(\w+\(\)\))?": "fit with --zero-inflated",
    r'Use how="nearest"': "Fit with --rounded COLUMN=nearest",
    r'Missingness with time="visit"': "--missingness BY:visit",
    r'Use time="linear"': "Use BY:linear",
    r"Put some in a second Joint, under a Product": "Keep some out with --independent",
    r"add it to the model's levels": "fit with it among the --levels",
    r", choose another margin, or give `levels`": ", or choose another margin",
    r"in Categorical\(levels=\[\.\.\.\]\), or make the column an ordered categorical": (
        "with --levels"
    ),
    r"or Categorical\(levels=\[\.\.\.\]\)": "or with --levels",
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
    r"`(penalty|id|time|death|end|tolerance)`": r"--\1",
    r" \(decimal=',' for 1,5\)": "",
    r"\bdecimal='(.)'": r"--decimal \1",
    r"\bdate_order='(\w+)'": r"--date-order \1",
    r"(?<=with )(sheet|encoding)=(?=')": r"--\1 ",
    r"(?<=with )(sheet|encoding)=": r"--\1",
    r"\btext=\[['\"](.+?)['\"]\]": lambda found: f"--text {shlex.quote(found[1])}",
    r"\bvalue_labels=False": "--no-value-labels",
    r": pandas\.wide_to_long\(table, \[(.*?)\], .*?\.reset_index\(\)": (
        r", with the id, the visit's number and one column for each of \1"
    ),
    r", for example with frame\.dropna\(how='all'\)": "",
    r"(?<=the right )decimal=": "--decimal",
    r"(?<=the right )date_order=": "--date-order",
    r",? or convert the column with pandas\.to_datetime\(\.\.\., format=\.\.\.\)": "",
    r"(?<=not a number\. )Correct it, or leave the cell blank if": (
        "Correct it, or leave the cell blank or name its text with --missing if"
    ),
}


def in_options(message: str) -> str:
    for phrase, replacement in _PHRASES.items():
        message = re.sub(phrase, replacement, message)
    return message
