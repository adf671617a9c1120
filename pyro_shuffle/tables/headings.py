"""What a column's name says of its contents."""

import re
from collections.abc import Hashable

_MEASURE = re.compile(
    r"(.* )?(age|weight|height|bmi|income|salary|wage|price|cost|amount|dose|hours|minutes|years|days|kg|cm)"
    r"( (in )?(years|yrs|months|days|kg|g|lbs?|cm|mg|usd|eur))?"
)


def words(name: Hashable) -> str:
    """A name in lower case with spaces between its words, so that householdID is "household id"."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", str(name))
    return re.sub(r"[^\w#]+|_+", " ", spaced).lower().strip()


def is_measure(name: Hashable) -> bool:
    """Whether the name is one under which 007 is seven, as in a file of fixed widths, and not a code."""
    return bool(_MEASURE.fullmatch(words(name)))
