"""Saving and loading."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxtyping import PyTree

from copulahmm_jax.chains.course import LEFT_OUT
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.model.advancing import reopened
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.storage import parts, strict_json
from copulahmm_jax.storage.parameters import TOLERANCES, ParameterReader, precision
from copulahmm_jax.storage.record import read_record, write_record
from copulahmm_jax.storage.staging import move_into_place, stage_in

FORMAT = 1
MAX_BYTES = 128 * 2**20
_SIGNATURE = "copulahmm_jax"


def save(fit_or_model: Fit | HMM, path: str | os.PathLike[str]) -> None:
    """Write a fit or a model, complete or not, to a JSON file that holds no patient data.

    The file is written whole or not at all, and only if it will load again. It holds every `prior`
    of a parameter, but of `fit(prior=function)` only the function's name.
    """
    is_fit = isinstance(fit_or_model, Fit)
    model = fit_or_model.model if is_fit else fit_or_model
    if not isinstance(model, HMM):
        raise ModelError(f"save() takes a Fit or an HMM first, not a {type(model).__name__}.")
    if model.template.transitions.paces == LEFT_OUT and not model.is_complete:
        # Loading puts this back, and older versions can then read the file.
        model = model.map_classes(
            lambda m: m.replace(transitions=m.transitions.replace(paces=None))
        )
    try:
        document = {
            "type": _SIGNATURE,
            "format": FORMAT,
            "precision": precision(model),
            "model": parts.write(model, "model"),
            "fit": write_record(fit_or_model) if is_fit else None,
        }
        content = strict_json.dumps(document)
        _read(content, model)
    except ValueError as error:
        raise ModelError(f"Cannot save {path}. {error}") from None
    with whole_file(path) as draft:
        draft.write_bytes(content)


def load(path: str | os.PathLike[str], like: PyTree = None) -> Fit | HMM:
    """Read what `save` wrote: a `Fit`, without its `data`, or an `HMM`. No code in the file is run.

    Args:
        path: The file.
        like: A model, fit or part that uses the classes of your own which the file names. Only its
            classes and the code of its modules matter, not its values.

    Raises:
        ModelError: If the file is damaged, inconsistent, foreign, too large or of a newer format.
    """
    with Path(path).open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    try:
        return _read(content, like.model if isinstance(like, Fit) else like)
    except ModelError as error:
        raise ModelError(f"Cannot load {path}. " + str(error)) from None


def _read(content: bytes, like: PyTree) -> Fit | HMM:
    if len(content) > MAX_BYTES:
        raise ModelError(f"It is too large for a model file: over {MAX_BYTES:,} bytes.")
    document = strict_json.loads(content)
    _check_header(document)
    reader = parts.PartReader(like, ParameterReader(document["precision"]))
    try:
        model = reader.read(document["model"], "model")
        if not isinstance(model, HMM):
            raise ModelError("Its model is not an HMM.")
        model = model if model.is_complete else reopened(model)
        return model if document["fit"] is None else read_record(document["fit"], model)
    except ModelError:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ModelError(f"It is damaged ({error}).") from error


def _check_header(document: strict_json.Json) -> None:
    if not isinstance(document, dict) or document.get("type") != _SIGNATURE:
        raise ModelError("It is not a model file that copulahmm_jax.save() wrote.")
    version = document.get("format")
    if type(version) is not int or version < 1:
        raise ModelError("Its format number is missing or damaged.")
    if version > FORMAT:
        raise ModelError(
            f"It has format {version}, but this version reads {FORMAT}. Upgrade copulahmm_jax."
        )
    strict_json.check_fields(document, ("type", "format", "precision", "model", "fit"), "The file")
    if document["precision"] not in list(TOLERANCES):
        raise ModelError(f"Its precision must be one of {list(TOLERANCES)}.")


@contextlib.contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the draft of one file, as `drafts` does. An error names the file, not its draft."""
    try:
        with drafts([Path(path)]) as (draft,):
            yield draft
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextlib.contextmanager
def drafts(paths: Sequence[Path], superseded: Sequence[Path] = ()) -> Iterator[list[Path]]:
    """Yield a path to write in place of each of `paths`, and move them all there at the end.

    Either all files are replaced or none is. A link is followed, and a file that is replaced keeps
    its permissions. `superseded` names older outputs to remove in the same step, if they exist.

    Raises:
        OSError: If a file cannot be replaced. The message names the folder that keeps the drafts.
    """
    targets = [Path(os.path.realpath(path)) for path in paths]
    for path, target in zip(paths, targets, strict=True):
        if target.exists() and not target.is_file():
            raise ModelError(f"Cannot save {path}. It is a folder or a device; give a file's name.")
    # A superseded link is removed, and not the file that it leads to.
    stale = {
        path.parent.resolve() / path.name
        for path in superseded
        if path.is_file() and path.resolve() not in targets
    }
    with contextlib.ExitStack() as stack:
        folders = {path.parent for path in (*targets, *stale)}
        stages = {folder: stack.enter_context(stage_in(folder)) for folder in folders}
        yield [stages[target.parent].draft(target) for target in targets]
        move_into_place(targets, sorted(stale), stages)
