from decimal import Decimal

import pytest

from sgl_disagg_ext.tools.verify.scoring import final_number


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7\n#### 1,200\nQuestion: 5 more", "1200"),
        ("She pays $18.00.", "18"),
        ("It falls to -4 degrees", "-4"),
        ("a loss: -$5", "-5"),
        ("so 10-3", "3"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
    ],
)
def test_final_number(text, number):
    assert final_number(text) == Decimal(number)


def test_text_without_a_number():
    assert final_number("no idea ####") is None
