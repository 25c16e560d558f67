"""Formulas against formulaic's own evaluation and closed forms."""

import json

import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from copulahmm_jax import DataError, ModelError, Panel
from copulahmm_jax.data.design import Design, level_codes

EVERY = np.arange(60)


def cohort(seed=0, n=60, **columns):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": np.arange(n) // 3,
            "age": rng.normal(64, 8, n),
            "blood pressure": rng.uniform(90, 160, n),
            "sex": rng.choice(["M", "F"], n),
            "stage": rng.integers(1, 4, n),
            "smoker": rng.choice(["Yes", "no"], n),
            "acute": rng.random(n) < 0.5,
        }
    ).assign(**columns)


def learned(formula, frame=None, names=None):
    panel = Panel.from_frame(cohort() if frame is None else frame, id="id")
    rows = np.arange(len(panel))
    design = Design.of(formula).learn(panel, rows, names)
    return design, design.matrix(panel, rows)


@pytest.mark.parametrize(
    "formula",
    [
        "1",
        "~ age * sex",
        "sex:age + C(stage)",
        "(age + sex + C(stage))**2",
        "sex / age",
        "sex:C(stage) + poly(age, 2):C(stage):C(acute)",
        "log(`blood pressure`) + `blood pressure` + I(age**2 / 100) + np.sqrt(age)",
        "center(age):sex + I(scale(age) ** 2)",
        "bs(age, df=5) + poly(stage, 2) + poly(`blood pressure`, degree=2, raw=True)",
        "bs(age, knots=[60, 66], degree=2):sex",
        "cr(age, df=3, constraints='center')",
        "C(stage, levels=[3, 1, 2]) + C(sex, contr.treatment('M')) + C(acute)",
    ],
)
def test_terms_are_formulaic_s_and_are_not_relearned(formula):
    design, matrix = learned(formula)
    expected = formulaic.model_matrix(formula, cohort())
    assert design.names == tuple(expected.columns[1:])
    np.testing.assert_allclose(matrix, expected.to_numpy(float)[:, 1:], atol=1e-12)

    loaded = Design.from_json(json.loads(json.dumps(design.to_json())))
    assert loaded == design and hash(loaded) == hash(design)
    few = Panel.from_frame(cohort()[:2], id="id")
    np.testing.assert_allclose(loaded.matrix(few, [0, 1]), matrix[:2], atol=1e-12)
    np.testing.assert_allclose(loaded.at(dict(cohort().iloc[7])), matrix[7], atol=1e-12)


def test_yes_no_comparisons_and_declared_categories():
    frame = cohort(grade=lambda f: pd.Categorical(f.stage, [2, 9, 3, 1]))
    design, matrix = learned("smoker + acute + I(age > 65) + I(sex != 'M') + grade", frame)
    assert design.names[:2] + design.names[4:] == ("smoker", "acute", "grade[T.3]", "grade[T.1]")
    expected = [frame.smoker == "Yes", frame.acute, frame.age > 65, frame.sex == "F"]
    np.testing.assert_array_equal(matrix.T[:4], expected)
    values = {"smoker": True, "acute": "no", "age": 70, "sex": "M", "grade": 1.0}
    np.testing.assert_array_equal(design.at(values), [1, 0, 1, 0, 0, 1])


@pytest.mark.parametrize("formula", ["bs(age, df=5)", "cr(age, df=3)"])
def test_a_spline_continues_along_its_tangent(formula):
    design, _ = learned(formula)
    for edge, outward in ((cohort().age.min(), -1), (cohort().age.max(), 1)):
        inside, at, far = (design.at({"age": edge + outward * step}) for step in (-1e-6, 0, 30))
        np.testing.assert_allclose(far, at + 30 * (at - inside) / 1e-6, atol=1e-4)


def test_similar_cohorts_give_equal_designs():
    first, second = (learned("age + sex", cohort(seed, 900))[0] for seed in (1, 2))
    assert first == second
    assert (first.centres, first.scales) == ((64, 0.5), (8, 0.5))


def test_named_terms_keep_their_order_and_levels():
    names = ["C(stage)[T.3]", "sex[T.F]", "age", "C(stage)[T.2]"]
    design, matrix = learned("age + sex + C(stage)", cohort(sex="M", stage=3, age=70), names)
    assert design.names == tuple(names)
    np.testing.assert_array_equal(matrix[0], [1, 0, 70, 0])
    values = {"age": 50, "sex": "F", "stage": 2}
    np.testing.assert_array_equal(design.at(values), [0, 1, 50, 1])
    np.testing.assert_array_equal(Design.of(design.formula).at(values, names), [0, 1, 50, 1])
    assert Design.from_json(design.to_json()) == design
    with pytest.raises(ModelError, match=r"for \['sex\[T.Male\]'\].*'sex\[T.M\]'"):
        learned("sex", names=["sex[T.Male]"])
    with pytest.raises(ModelError, match="learned from data"):
        Design.of("center(age)").at({"age": 3}, ["center(age)"])


def test_only_the_rows_that_are_read_must_be_complete():
    frame = cohort().astype({"age": object})
    frame.loc[4, ["age", "sex"]] = ["unknown", None]
    panel = Panel.from_frame(frame[::-1], id="id")
    rows = np.flatnonzero(panel.order != 55)
    design = Design.of("age + sex").learn(panel, rows)
    assert not design.matrix(panel, rows)[panel.order == 55].any()
    with pytest.raises(DataError, match=r"Subject 1, row 55, column 'age' \('unknown'\)"):
        design.matrix(panel, EVERY)


@pytest.mark.parametrize(
    ("formula", "column", "value", "message"),
    [
        ("age", "age", np.nan, "is missing"),
        ("age", "age", np.inf, "is infinite"),
        ("log(age)", "age", 0, r"log\(age\) is infinite or undefined"),
        ("sex", "sex", "m", "has not seen this level. It knows 'F', 'M'"),
        ("I(sex == 'M')", "sex", "m", "has not seen this level"),
        ("C(stage)", "stage", 7, "has not seen this level"),
        ("smoker", "smoker", "former", "not a yes/no value"),
    ],
)
def test_a_bad_cell_is_named(formula, column, value, message):
    design, _ = learned(formula)
    frame = cohort()
    frame.loc[7, column] = value
    with pytest.raises(DataError, match=f"Subject 2, row 7, column '{column}'.*{message}"):
        design.matrix(Panel.from_frame(frame, id="id"), EVERY)


@pytest.mark.parametrize(
    ("formula", "frame", "message"),
    [
        ("age + sex", cohort(sex="F"), "'sex' of .* is the same on every row"),
        ("stage + age", cohort(age=0.1), "'age' of .* is the same on every row"),
        ("age + stage + I(2 * age + 1)", cohort(), r"age \+ 1\)' of .* collinear with 'age', so"),
        ("C(id)", cohort(n=900), "more than 200 terms"),
        ("bs(stage, df=9)", cohort(), "knots and bounds are not distinct"),
        ("age", cohort(age=["1,5", "2,5"] * 30), "decimal comma"),
        ("Age", cohort(), "Did you mean 'age'"),
    ],
)
def test_terms_that_cannot_be_learned(formula, frame, message):
    with pytest.raises(DataError, match=message):
        learned(formula, frame)


@pytest.mark.parametrize(
    "formula",
    [
        "",
        "age +",
        "[age)",
        "y ~ age",
        "age | sex",
        ".",
        "0 + age",
        "age - 1",
        "2:age",
        "print(age)",
        "age.sum()",
        "I(age[0])",
        "I([x for x in age])",
        "{lambda: age}",
        "I(9**9**9)",
        "(a + b)**9**9",
        "(a + b + c + d + e + f + g + h + i + j)**6",
        "*".join(f"x{i}" for i in range(30)),
        "I(" + "-" * 1000 + "age)",
        "bs(age, df=1000000)",
        "poly(age, degree=len(age))",
        "log(bs(age, df=4))",
        "C(sex, contr.sum)",
    ],
)
def test_formulas_outside_the_grammar_are_refused(formula):
    with pytest.raises(ModelError, match="is not allowed"):
        Design.of(formula)


@pytest.mark.parametrize(
    "damage",
    [
        {"formula": "print(age)"},
        {"formula": 3},
        {"columns": ["age"]},
        {"names": None},
        {"names": ["a", "b", "c", "d"]},
        {"scales": [1, 1, 1, 0]},
        {"centres": [0, 0, 0, "0"]},
        {"levels": []},
        {"levels": [["sex", "FM"]]},
        {"levels": [["sex", ["M", "M"]]]},
        {"states": []},
        {"states": [["bs(age, df=3)", [[80, 40]]]]},
        {"extra": 1},
    ],
)
def test_a_damaged_design_is_refused(damage):
    node = learned("bs(age, df=3) + sex")[0].to_json()
    with pytest.raises(ModelError, match="damaged"):
        Design.from_json(node | damage)


def test_plain_columns_may_have_any_name():
    panel = Panel.from_frame({"a`b + c": [1.0, 5.0], "flag": ["yes", "yes"]})
    design = Design.of_columns(["flag", "a`b + c"]).learn(panel, [0, 1])
    np.testing.assert_array_equal(design.matrix(panel, [1]), [[0, 0], [1, 5]])
    assert Design.from_json(design.to_json()) == design


def coded(design, frame, **options):
    return design.coded_columns(Panel.from_frame(frame, id="id"), **options)


@pytest.mark.parametrize(
    "formula",
    [
        "age * sex + smoker + acute",
        "sex:C(stage) + (age + `blood pressure`)**2",
        "log(age) + I(age**2 / 100 - 2**-1) + sqrt(age):tanh(age / 50) + I(age**0.3) + abs(age)",
        "I(minimum(age, 60.5) * (age > 55)) + I(maximum(sin(age), cos(age))) + exp(-age / 9)",
        "center(age):sex + I(scale(age) ** 2) + poly(`blood pressure`, 4)",
        "bs(age, df=6):sex + poly(stage, 2, raw=True)",
        "bs(age, knots=[60], degree=1) + bs(log(`blood pressure`), df=6, degree=5)",
        "cr(age, df=4) + cr(`blood pressure`, knots=[120])",
        "C(sex, contr.treatment('M')) + I(sex == 'M'):age + I(stage != '2') + C(acute)",
        "C(smoker) + smoker:age + C(stage, levels=[3, 1, 2]) + stage:age",
        "C(numeral) + I(numeral):age + grade",
    ],
)
def test_traced_arrays_give_the_terms_of_a_table_and_their_derivatives(formula):
    extra = {
        "numeral": lambda f: (f.stage * 10).astype(str),
        "grade": lambda f: pd.Categorical(f.id % 3, [2, 0, 1]),
    }
    design, _ = learned(formula, cohort(**extra))
    new = cohort(1, age=np.linspace(20.1, 110, 60), **extra)  # Also beyond the knots.
    expected = design.matrix(Panel.from_frame(new, id="id"), EVERY).reshape(20, 3, -1)
    columns = {name: values.reshape(20, 3) for name, values in coded(design, new).items()}

    def at_age(age):
        return design.evaluate(columns | {"age": age})

    age = columns["age"]
    with jax.numpy_rank_promotion("raise"):
        terms, slopes = jax.jit(lambda age: jax.jvp(at_age, (age,), (jnp.ones_like(age),)))(age)
    np.testing.assert_allclose(terms, expected, rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(at_age(age), expected, rtol=1e-12, atol=1e-12)
    differences = (at_age(age + 1e-5) - at_age(age - 1e-5)) / 2e-5
    np.testing.assert_allclose(slopes, differences, rtol=1e-6, atol=1e-7)


def test_arrays_hold_numeric_levels_by_value_and_text_by_code():
    design, _ = learned("C(stage) + sex + I(age > 60)")
    terms = design.evaluate(
        {"stage": jnp.array([3, 1, 0]), "sex": [1, 0.5, 0], "age": [np.nan, 70, 50]}
    )
    expected = [[0, 1, 1, np.nan], [0, 0, np.nan, 1], [np.nan, np.nan, 0, 0]]
    np.testing.assert_array_equal(terms, expected)
    with pytest.raises(DataError, match="Missing: 'age'"):
        design.evaluate({"stage": 1, "sex": 0})
    long_codes = learned("C(site)", cohort(site=2**60 + EVERY % 2))[0]
    with pytest.raises(ModelError, match="cannot be told apart"):
        long_codes.evaluate({"site": 0.0})


def test_whole_powers_have_second_derivatives_at_zero():
    design = Design.of("I(x**1) + I(x**2) + poly(x, 3, raw=True)")
    curvature = jax.jit(jax.hessian(lambda x: design.evaluate({"x": x})))(0.0)
    np.testing.assert_array_equal(curvature, [0, 2, 0, 2, 0])


def test_designs_that_order_the_levels_differently_share_one_coding():
    pairs = [learned(formula) for formula in ("sex", "C(sex, contr.treatment('M'))")]
    codes = level_codes(design for design, _ in pairs)
    assert codes == {"sex": {"F": 0, "M": 1}}
    columns = coded(pairs[1][0], cohort(), codes=codes)
    for design, matrix in pairs:
        np.testing.assert_array_equal(design.evaluate(columns, codes=codes), matrix)


def test_coded_columns_are_sorted_and_checked_where_they_are_read():
    design, _ = learned("age + sex")
    frame = cohort()
    frame.loc[4, "sex"] = None
    panel = Panel.from_frame(frame[::-1], id="id")
    expected = frame.sex.map({"F": 0, "M": 1}).to_numpy()[::-1][panel.order]
    np.testing.assert_array_equal(design.coded_columns(panel)["sex"], expected)
    with pytest.raises(DataError, match=r"Subject 1, row 55, column 'sex'.*is missing"):
        design.coded_columns(panel, EVERY)
    frame.loc[4, "sex"] = "m"
    with pytest.raises(DataError, match=r"Subject 1, row 4, column 'sex'.*has not seen"):
        coded(design, frame)
    assert np.isnan(coded(design, frame, rows=EVERY[5:])["sex"][:5]).all()


def test_a_design_that_spells_everything_out_needs_no_table():
    formula = "C(sex, levels=['M', 'F']) * bs(age, knots=[60], lower_bound=50, upper_bound=70)"
    names = learned(formula)[0].names[::-1]
    design = Design.of(formula)
    terms = design.evaluate(coded(design, cohort(), names=names), names)
    np.testing.assert_allclose(terms, learned(formula, names=names)[1], atol=1e-12)
    with pytest.raises(ModelError, match="Give one coefficient for each term"):
        design.evaluate({"sex": 0, "age": 60}, names[1:])
    np.testing.assert_array_equal(Design.of_columns(["b", "a"]).evaluate({"a": 1, "b": 2}), [2, 1])


@pytest.mark.parametrize("formula", ["x", "C(x)", "I(x == 'M')", "scale(x)", "bs(x, df=4)"])
def test_arrays_cannot_stand_in_for_a_table_that_was_never_seen(formula):
    with pytest.raises(ModelError, match=r"The term .*x.* from a table.*initialize\(model, panel"):
        Design.of(formula).evaluate({"x": jnp.zeros(3)}, ["x[T.2]"])


def test_coefficients_that_name_text_levels_need_no_table():
    terms = Design.of("x").evaluate({"x": jnp.array([0.0, 2, 1])}, ["x[T.M]", "x[T.X]"])
    assert terms.tolist() == [[0, 0], [0, 1], [1, 0]]
