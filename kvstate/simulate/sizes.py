"""Numbers of tokens and bytes as people write and read them."""

import re
from collections.abc import Callable
from decimal import Decimal

from kvstate.errors import InvalidArgument

_SUFFIXES = {"G": 10**9, "M": 10**6, "k": 10**3}
_MULTIPLES = {"": 1} | {suffix.lower(): value for suffix, value in _SUFFIXES.items()}
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?(?:e\+?\d{1,2})?)([kmg]?)")
_BYTE_UNITS = {"TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "B": 1}
_BYTE_MULTIPLES = {unit.lower(): value for unit, value in _BYTE_UNITS.items()} | {
    f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)
}
_BYTES = re.compile(r"(\d{1,18}(?:\.\d{1,9})?) ?([kmgt]i?b|b?)")
_TIMES = re.compile(r"(\d{1,6}(?:\.\d{1,6})?)x")
_WITH_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")


def parse_series(
    options: list[str], parse: Callable[[str], list[int]], own: int | None
) -> list[int]:
    """In ascending order. `8GiB..1TiB` doubles from one to the other; `2x` is twice `own`."""

    def sizes_of(text: str) -> list[int]:
        if not (found := _TIMES.fullmatch(text.strip())):
            return parse(text)
        if own is None:
            raise InvalidArgument(f"{text} multiplies the size in a log, and there is none to use")
        return [int(Decimal(found[1]) * own)]

    sizes = set()
    for option in options:
        for part in [option] if _WITH_THOUSANDS.fullmatch(option) else option.split(","):
            first, *ends = sorted(size for end in part.split("..") for size in sizes_of(end))
            for last in ends if first else ():
                sizes |= {first << power for power in range((last // first).bit_length())}
            sizes |= {first, *ends}
    return sorted(sizes)


def parse_sizes(text: str) -> list[int]:
    """`3000000`, `3,000,000`, `3e6` or `3M`, or several with commas between: `0.5M,1M`."""
    if _WITH_THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    sizes = []
    for part in text.split(","):
        found = _SIZE.fullmatch(part.strip().replace("_", "").lower())
        size = Decimal(found[1]) * _MULTIPLES[found[2]] if found else None
        if size is None or size != int(size):
            raise InvalidArgument(
                f"{part!r:.40} is not a number of tokens; write it as 3000000, 500k or 1.5M"
            )
        sizes.append(int(size))
    return sizes


def parse_bytes(text: str) -> list[int]:
    """`72GiB`, `80GB` or plain bytes, or several with commas between."""
    sizes = []
    for part in text.split(","):
        if not (found := _BYTES.fullmatch(part.strip().lower())):
            raise InvalidArgument(f"{part!r:.40} is not a size; write it as 72GiB, 80GB or 512MiB")
        sizes.append(int(Decimal(found[1]) * _BYTE_MULTIPLES[found[2] or "b"]))
    return sizes


def format_bytes(num_bytes: int) -> str:
    unit = next((unit for unit, value in _BYTE_UNITS.items() if num_bytes >= value), "B")
    return f"{num_bytes / _BYTE_UNITS[unit]:.4g}{unit}"


def format_size(num_tokens: float) -> str:
    """To three digits, so that a size rounded down to whole blocks reads as it was given."""
    rounded = float(f"{num_tokens:.3g}")
    for suffix, value in _SUFFIXES.items():
        if rounded >= value:
            return f"{rounded / value:g}{suffix}"
    return f"{rounded:g}"
