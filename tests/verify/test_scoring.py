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
        ("0.00001", "0.00001"),
        ("1e-05", "0.00001"),
        ("#### 2.5E+16", "25000000000000000"),
        (r"$3 \times 10^{-4}$", "0.0003"),
        ("\u22125", "-5"),
        ("it is \u20135", "-5"),
        ("pages 3\u20135", "5"),
        (r"-\$1{,}200", "-1200"),
        ("1\u202f200\u202f000", "1200000"),
        ("\uff0d\uff11\uff0e\uff15", "-1.5"),
        ("#### 3/4", "0.75"),
        (r"\boxed{-\frac{1}{8}}", "-0.125"),
        ("5 eggs at $2/day", "2"),
    ],
)
def test_final_number(text, number):
    assert final_number(text) == Decimal(number)


@pytest.mark.parametrize("text", ["no idea ####", "1/0", "1e" + "9" * 30])
def test_text_without_a_number(text):
    assert final_number(text) is None
