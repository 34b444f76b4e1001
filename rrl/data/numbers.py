"""Text to numbers. Training and a deployed policy both use this, so that they read a cell alike."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rrl.core import BOOLEAN_WORDS, MISSING_WORDS

WORDS = BOOLEAN_WORDS | dict.fromkeys([*MISSING_WORDS, "none"])
NUMBER = r"^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)$"
DECIMAL_COMMA = r"^[-+]?[0-9]*,[0-9]+(e[-+]?[0-9]+)?$"
LEADING = "^[-+]?[1-9][0-9]{0,2}"
AMBIGUOUS = LEADING + ",[0-9]{3}$"
WITH_UNIT = r"^[-+]?[0-9][0-9.,]*\s*[^-\s0-9.,:]|^[-+]?[$€£]\s*[0-9]"
# By the separator of thousands: the cells which show that it is one, and the decimals that may follow.
GROUPED = {
    "[ \u00a0\u202f\u2009'\u2019]": (LEADING + "[ \u00a0\u202f\u2009'\u2019][0-9]{3}", "[.,]"),
    ",": (r"^[-+]?[0-9,]*\.[0-9]|" + LEADING + "(,[0-9]{3}){2}", r"\."),
    r"\.": (LEADING + r"(\.[0-9]{3})+,|" + LEADING + r"(\.[0-9]{3}){2,}$", ","),
}


def matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, pattern).fill_null(False)


def tidied(text: pa.Array) -> pa.Array:
    """In lower case, with no padding, and with no separators of thousands where some cell shows that they are such."""
    text = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(text)), "\u2212", "-")
    for separator, (evidence, mark) in GROUPED.items():
        is_grouped = matches(text, f"{LEADING}({separator}[0-9]{{3}})+({mark}[0-9]+)?$")
        if is_grouped.true_count and matches(text, evidence).true_count:
            text = pc.if_else(is_grouped, pc.replace_substring_regex(text, separator, ""), text)
    return text


def has_decimal_commas(text: pa.Array) -> bool:
    """A cell like 1,234 does not count, as its comma may separate thousands."""
    text = pc.utf8_trim_whitespace(text.filter(pc.match_substring(text, ",")))
    return bool(len(text) and pc.and_not(matches(tidied(text), DECIMAL_COMMA), matches(text, AMBIGUOUS)).true_count)


def parse_numbers(text: pa.Array, decimal_comma: bool) -> tuple[np.ndarray, np.ndarray]:
    """`[N]` numbers, and which cells are none. Those are NaN, and so are empty cells and words such as n/a."""
    if not (decimal_comma and pc.match_substring(text, ".").true_count):
        with suppress(pa.ArrowInvalid):  # most columns need no tidying
            plain = pc.replace_substring(text, ",", ".") if decimal_comma else text
            return plain.cast(pa.float64()).to_numpy(False), np.zeros(len(text), bool)
    text = tidied(text)
    if decimal_comma:  # a point is then a mistake, so it must not parse
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    word = pc.index_in(text, pa.array(list(WORDS), text.type))
    text = pc.if_else(word.is_valid(), pa.array(list(WORDS.values()), text.type).take(word), text)
    wrong = pc.and_not(text.is_valid(), matches(text, NUMBER))
    return pc.if_else(wrong, None, text).cast(pa.float64()).to_numpy(False), wrong.to_numpy(False)


def why_no_number(cell: str, decimal_comma: bool) -> str | None:
    """What is wrong with a `cell` that starts like a number. It is None for a word."""
    causes = {
        r"^\.\.\.$": "NumPy has left out entries there. Write the vectors with json.dumps(vector.tolist())",
        AMBIGUOUS: "that comma could mark decimals or thousands. Write the number with no comma",
        WITH_UNIT: "a number is needed, with no unit. Put the unit in the column's name",
    }
    if decimal_comma and re.match(NUMBER, cell.strip()):
        return "other cells have decimal commas. Use one mark, and none for thousands"
    return next((cause for form, cause in causes.items() if re.match(form, cell.strip())), None)
