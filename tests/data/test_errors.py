import copy
import pickle
import warnings

import pytest

import copulahmm_jax as ch
from copulahmm_jax.errors import Message, argument, for_command, join_messages


def raised(function, *arguments, **options):
    with pytest.raises(ch.DataError) as caught:
        function(*arguments, **options)
    return caught.value


def place(error):
    return error.subject, error.row, error.column


def test_an_error_about_a_cell_has_its_subject_row_and_column():
    panel = ch.Panel.from_frame({"id": [7, 3, 3], "x": ["1", "2", "high"]}, id="id")
    error = raised(panel.numbers, "x")
    assert place(error) == (3, 2, "x") and type(error.subject) is int
    assert place(raised(panel.numbers, "y")) == (None, None, "y")
    assert place(ch.ModelError("No place.")) == (None, None, None)


def test_a_file_s_error_has_the_first_fault_s_place_and_every_fault_s_two_wordings(tmp_path):
    (path := tmp_path / "visits.csv").write_text(
        "id;day;cost\na;01/02/2021;1,250\nb;03/04/2021;950\n"
    )
    error = raised(ch.read_panel, path, id="id", time="day")
    for same in (error, pickle.loads(pickle.dumps(error)), copy.deepcopy(error)):
        python, command = str(same), for_command(str(same))
        assert type(same) is ch.DataError and place(same) == ("a", 2, "day")
        assert "date_order='dmy'" in python and "decimal=','" in python and "--" not in python
        assert "--date-order dmy" in command and "--decimal ," in command and "=" not in command


def test_the_command_s_wording_leaves_a_user_s_text_alone():
    panel = ch.Panel.from_frame({"`end`": ["decimal=','"]})
    command = for_command(str(raised(panel.numbers, "`end`")))
    assert """column '`end`' ("decimal=','")""" in command and "--missing" in command


def test_both_wordings_survive_joining_and_a_warning():
    message = join_messages(" ", ["Raise " + Message("n", "--n") + ".", argument("text", ["a b"])])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.warn(message, stacklevel=1)
    assert message == "Raise n. text=['a b']"
    assert for_command(str(caught[0].message)) == "Raise --n. --text 'a b'"
    filled = ("{n} steps. Raise " + Message("n", "--n")).format(n=5)
    assert (filled, for_command(filled)) == ("5 steps. Raise n", "5 steps. Raise --n")
