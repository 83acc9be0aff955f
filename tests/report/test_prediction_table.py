from pdisco_jax.report.prediction_table import table_headings
from tests.helpers import tiny_model


def test_a_lent_column_never_takes_the_name_of_another():
    lent = ["label", "given_label", "Flags", "flags", "site"]
    assert table_headings(tiny_model(), lent)[-5:] == [
        "given_given_label",
        "given_label",
        "given_Flags",
        "given_given_flags",
        "site",
    ]
