import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from keras_eum._rows.copies import originals, unseen
from keras_eum._rows.fingerprints import prints_of


def sentences(rng, count):
    return np.array([" ".join(f"w{i}" for i in rng.zipf(1.2, 9)) for _ in range(count)])


def mixed(rng, count):
    columns = {"city": rng.choice(["Oslo", "Lima"], count), "amount": rng.lognormal(size=count)}
    return pd.DataFrame({**columns, "age": rng.integers(18, 90, count), "at": rng.random(count)})


TELLING = {
    "measures": lambda rng, n: rng.normal(size=(n, 20)),
    "two measures": lambda rng, n: rng.normal(size=(n, 2)),
    "images": lambda rng, n: rng.integers(256, size=(n, 8, 8, 3), dtype="uint8"),
    "words": lambda rng, n: sparse.random(n, 3000, 0.01, "csr", random_state=rng).ceil(),
    "sentences": sentences,
    "mixed": mixed,
}
# Chance could give one of these rows twice, but not eighteen times.
DISCRETE = {
    "30 flags": lambda rng, n: rng.random((n, 30)) < 0.5,
    "ten ratings": lambda rng, n: rng.integers(5, size=(n, 10)),
    "six codes": lambda rng, n: rng.permutation(10**6)[:n, None] // 10 ** np.arange(6) % 10,
    "short texts": lambda rng, n: np.char.add("Order ", rng.permutation(n).astype(str)),
}
RECURRING = {
    "8 flags": lambda rng, n: rng.random((n, 8)) < 0.5,
    "20 flags": lambda rng, n: rng.random((n, 20)) < 0.5,
    "rare flags": lambda rng, n: rng.random((n, 30)) < 0.05,
    "related flags": lambda rng, n: (rng.random((n, 1)) < 0.5) ^ (rng.random((n, 24)) < 0.1),
    "one-hot": lambda rng, n: np.hstack([np.eye(10)[rng.integers(10, size=n)] for _ in range(4)]),
    "ratings": lambda rng, n: rng.integers(5, size=(n, 7)),
    "merchants": lambda rng, n: np.char.add("The shop ", rng.integers(2500, size=n).astype(str)),
    "merchants' flags": lambda rng, n: sparse.eye(2500).tocsr()[rng.integers(2500, size=n)],
    "cases": lambda rng, n: rng.normal(size=(12, 20))[rng.integers(12, size=n)],
    "blanks": lambda rng, n: np.where(rng.random((n, 1)) < 0.3, np.nan, rng.normal(size=(n, 5))),
}


def take(table, rows):
    return table.iloc[rows] if hasattr(table, "iloc") else table[rows]


@pytest.mark.parametrize("kind", TELLING | DISCRETE)
def test_over_sampled_rows_lead_to_their_originals(kind, rng):
    x, y = (TELLING | DISCRETE)[kind](rng, 900), np.arange(900) < 47
    rows = np.r_[np.arange(900), rng.integers(47, size=806)]
    np.testing.assert_array_equal(originals(prints_of(take(x, rows), y[rows])), rows)


@pytest.mark.parametrize("kind", RECURRING)
def test_rows_that_recur_by_chance_are_no_copies_even_with_one_label_each(kind, rng):
    x = RECURRING[kind](rng, 5000)
    y = (prints_of(x, np.zeros(5000)).rows >> np.uint64(40)) % 5 == 0
    prints = prints_of(x, y)
    assert np.sum(originals(prints, for_promise=True) != np.arange(5000)) <= 5
    known, new = np.arange(4000), np.arange(4000, 5000)
    assert unseen(prints.take(known), prints.take(new)).mean() > 0.99


def ages(rng):
    age = rng.normal(45, 14, 5000).round()
    return np.c_[age, age**2], age > 65


def calendar(rng):
    month, hour = rng.integers(12, size=20_000), rng.integers(24, size=20_000)
    waves = [wave(one) for wave in (np.sin, np.cos) for one in (month, hour)]
    return np.c_[month, hour, *waves], (hour > 20) & (month < 6)


def shops(rng):
    shop = rng.integers(600, size=10_000)
    return np.eye(600, dtype=bool)[shop], shop % 10 == 0


def symptoms(rng):
    is_ill = rng.random(8000) < 0.1
    return rng.random((8000, 60)) < np.where(is_ill, 0.97, 0.03)[:, None], is_ill


def catalogue(rng):
    record = rng.choice(100, 5000, p=(often := 1 / np.arange(1, 101)) / often.sum())
    return rng.normal(size=(100, 8))[record], record % 7 == 3


@pytest.mark.parametrize("draw", [ages, calendar, shops, symptoms, catalogue])
def test_a_table_whose_labels_follow_a_rule_keeps_its_rows(draw, rng):
    prints = prints_of(*draw(rng))
    own = np.arange(len(prints.rows))
    np.testing.assert_array_equal(originals(prints, for_promise=True), own)
    assert unseen(prints.take(own[1000:]), prints.take(own[:1000])).all()


def test_a_table_of_ratings_that_a_join_doubled(rng):
    x, y, rows = rng.integers(5, size=(900, 12)), rng.random(900) < 0.1, np.arange(1800) % 900
    np.testing.assert_array_equal(originals(prints_of(x[rows], y[rows])), rows)
    with pytest.raises(ValueError, match="300 of its 300 rows are training rows"):
        unseen(prints_of(x, y), prints_of(x[:300], y[:300]))


def test_conflicting_labels_hide_no_copies(rng):
    rows, x = np.r_[np.arange(900), rng.integers(47, size=806)], rng.normal(size=(900, 20))
    found = originals(prints_of(np.r_[x[rows], x[100:125]], np.r_[rows < 47, [True] * 25]))
    np.testing.assert_array_equal(found[: len(rows)], rows)


@pytest.mark.parametrize("label", [False, True])
def test_a_record_that_recurs_is_no_copy(label, rng):
    x, y, is_it = rng.normal(size=(4000, 6)), rng.random(4000) < 0.1, rng.random(4000) < 0.3
    x[is_it], y[is_it] = x[0], label
    prints = prints_of(x, y)
    np.testing.assert_array_equal(originals(prints, for_promise=True), np.arange(4000))
    assert unseen(prints.take(np.arange(3000)), prints.take(np.arange(3000, 4000))).all()


def test_no_promise_rests_on_a_guess_about_repeats(rng):
    x, y = rng.normal(size=(3000, 6)), np.arange(3000) < 300
    uneven, even = (
        np.r_[np.arange(3000), np.tile(some, 6)] for some in (range(40), range(0, 3000, 4))
    )
    with pytest.raises(ValueError, match=r"40 rows that make 280 of the 3,240.*find_copies=False"):
        originals(prints_of(x[uneven], y[uneven]), for_promise=True)
    np.testing.assert_array_equal(originals(prints_of(x[uneven], y[uneven])), uneven)
    np.testing.assert_array_equal(originals(prints_of(x[even], y[even]), for_promise=True), even)


def test_duplicates_as_common_as_in_training_are_left_out_but_a_late_split_is_refused(rng):
    x, y = rng.normal(size=(3000, 6)), np.arange(3000) % 10 == 0

    def counted(extra):
        rows = rng.permutation(np.r_[np.arange(3000), extra])
        known, new = rows[800:], rows[:800]
        found = unseen(prints_of(x[known], y[known]), prints_of(x[new], y[new]))
        return sorted(new[found]), sorted(set(new) - set(known))

    np.testing.assert_array_equal(*counted(rng.integers(3000, size=200)))
    with pytest.raises(ValueError, match="split before you over-sample"):
        counted(rng.choice(np.flatnonzero(y), 2400))


def test_products_whose_labels_vary_are_no_copies(rng):
    products = rng.integers(300, size=5000)
    x, y = rng.normal(size=(300, 6))[products], rng.random(5000) < rng.beta(0.3, 2, 300)[products]
    np.testing.assert_array_equal(originals(prints_of(x, y)), np.arange(5000))


@given(st.integers(0, 99), st.integers(1, 40))
def test_a_rows_print_depends_on_its_values_alone(seed, width):
    rng = np.random.default_rng(seed)
    x = rng.integers(-1, 2, (60, width))
    expected = prints_of(x, y := np.zeros(60))
    padded = np.pad(x, [(0, 0), (0, 19)]).astype("int8")
    forms = -(-1.0 * x), sparse.csc_array(x), pd.DataFrame(x), tf.constant(x), x.tolist(), padded
    for form in (*forms, {"only": x}, tf.sparse.from_dense(x), tf.RaggedTensor.from_tensor(x)):
        np.testing.assert_equal(tuple(prints_of(form, y)), tuple(expected))
    np.testing.assert_array_equal(
        expected.rows[:, None] == expected.rows, (x[:, None] == x).all(-1)
    )


def test_validation_rows_that_also_train_are_refused_unless_they_are_a_trace(rng):
    x, y = rng.normal(size=(3000, 5)), np.arange(3000) % 10 == 0
    known = prints_of(x[:2000], y[:2000])
    for rows in (np.arange(50), np.arange(1900, 3000), np.r_[0:50:10, 2000:3000]):
        with pytest.raises(ValueError, match="are training rows, such as row 0"):
            unseen(known, prints_of(x[rows].astype("float32"), y[rows]))
    rows = np.r_[1, 2000:3000, 2000]
    counted = unseen(known, prints_of(x[rows], y[rows]))
    assert np.flatnonzero(~counted).tolist() == [0, 1001]
    flags = prints_of(x > 0, y)
    with pytest.raises(ValueError, match="3,000 of its 3,000"):
        unseen(flags, flags)
