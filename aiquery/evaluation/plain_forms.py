"""An answer as the scorers compare it: text without its styling, and a number however it is written."""

import re
import unicodedata
from decimal import Decimal

_CURRENCY = r"(?:[A-Za-z]{0,2}\$|[¢-¥฿\u20a0-\u20c0])"
_SIGNED_CURRENCY = re.compile(rf"(?<![A-Za-z\d])-({_CURRENCY} ?)(?=\.?\d)")
_MINUS = re.compile(rf"\u2212|\u2013(?={_CURRENCY}?\.?\d)")
_POWER = re.compile(r"(?<=\d)⁻?[⁰¹²³⁴-⁹]+")
_WHOLE_BEFORE_FRACTION = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞]|\\[dt]?frac)")
_FRACTION_SIGN = re.compile("[¼-¾⅐-⅞]")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}")
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:(?:[,\u00a0\u2009\u202f]|\{,\})\d{3})+(?!,?\d)")

# A sign or separator before a digit stays, so that -5 is not 5 and 3.14 is not 314.
_PUNCTUATION = re.compile(r"-(?!\.?\d)|[.,:](?!\d)|[!?;\"`*_()\[\]{}\u201c-\u201e«»¿¡。、\u2013\u2014]")
_APOSTROPHES = re.compile("['\u2018\u2019]")

# Digits within a word such as H2O are no number. Chinese, Japanese and Korean need no space before one.
_WORD = r"[^\W_\u2e80-\ud7ff]"
_DIGITS = r"\d(?:[.,]?\d)*(?:[eE][-+]?\d{1,3})?"
# One match takes in all of 1/2, 2^3 or 10:30, so that no part of it passes for the answer.
_QUANTITY = re.compile(
    rf"(?:√|sqrt[({{]|\^[({{]?)?(?:(?<!{_WORD})-)?(?:(?<=\.\.)|(?<!{_WORD})(?<!{_WORD}_)(?<!\.)\.?)"
    rf"(?:\d+ (?=\d+/\d))?{_DIGITS}(?:(?: ?/ ?|\^[({{]?|:)-?{_DIGITS})*"
)
_DECIMAL = r"(?=\.?\d)\d*(?:\.\d+)?(?:[eE][-+]?\d{1,3})?"
_NUMBER = re.compile(rf"([-+]?)(?:(\d+) (?=\d+/))?({_DECIMAL})(?: ?/ ?(-?{_DECIMAL}))?")


def normalized(text: str) -> str:
    text = unicodedata.normalize("NFKC", _plain_numbers(text)).casefold()
    return " ".join(_PUNCTUATION.sub(" ", _APOSTROPHES.sub("", text)).split()) or text.strip()


def number(text: str) -> Decimal | None:
    """The value of a text that is one number, such as -1,234.5 or 1 1/2."""
    found = _NUMBER.fullmatch(_plain_numbers(text).strip())
    if found is None:
        return None
    sign, whole, digits, divisor = found.groups()
    value = Decimal(digits)
    if divisor:
        if not Decimal(divisor):
            return None
        value = Decimal(whole or 0) + value / Decimal(divisor)
    return value.copy_negate() if sign == "-" else value


def last_number(text: str) -> Decimal | None:
    found = _QUANTITY.findall(_plain_numbers(text))
    return number(found[-1]) if found else None


def _plain_numbers(text: str) -> str:
    """One spelling for each sign, power and fraction, and no separator between thousands."""
    text = _POWER.sub(lambda power: "^" + unicodedata.normalize("NFKC", power[0]), text)
    text = _WHOLE_BEFORE_FRACTION.sub(" ", text)
    text = _FRACTION_SIGN.sub(lambda sign: unicodedata.normalize("NFKC", sign[0]), text)
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    text = _THOUSANDS.sub(lambda digits: re.sub(r"\D", "", digits[0]), text)
    return _SIGNED_CURRENCY.sub(r"\1-", _MINUS.sub("-", text.replace("\u2044", "/")))
