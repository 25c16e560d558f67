"""A few of the random models that benchmarks/combinations.py runs by the hundred."""

import pytest

from tests.combinations import checks, generator


@pytest.fixture(scope="module")
def case():
    return checks.Case(1)


@pytest.mark.parametrize("check", checks.CHECKS)
@pytest.mark.parametrize("draw", range(3))
def test_a_random_model_passes_every_check(case, check, draw):
    check(case, draw)


@pytest.mark.parametrize("structure", [0, 69])
def test_a_random_model_equals_enumeration(structure):
    checks.enumeration(checks.Case(structure), 1)


def test_random_models_can_be_written_with_and_without_values():
    for recipe in map(generator.recipe, range(60)):
        assert generator.given(recipe).is_complete
        assert generator.blank(recipe).state_names == generator.given(recipe).state_names


@pytest.mark.slow
@pytest.mark.parametrize("check", checks.BATCH_CHECKS)
@pytest.mark.parametrize("structure", [0, 1, 69])
def test_a_batch_of_a_random_model_agrees_with_its_panel(structure, check):
    check(checks.Case(structure), 1)
