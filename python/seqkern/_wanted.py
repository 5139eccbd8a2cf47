"""The `wanted=` of the explicit backwards."""

from collections.abc import Iterable


def wanted_flags(operator: str, wanted: Iterable[str], names: tuple[str, ...]) -> list[bool]:
    """Tell for each of `names` whether it is wanted."""
    if not isinstance(wanted, Iterable) or getattr(wanted, "ndim", 1) == 0:
        raise TypeError(f"{operator}: wanted is of type {type(wanted).__name__}, expected names among {names}")
    chosen = (wanted,) if isinstance(wanted, str) else tuple(wanted)
    for name in chosen:
        if not isinstance(name, str):
            raise TypeError(
                f"{operator}: wanted has an item of type {type(name).__name__}, expected names among {names}"
            )
        if name not in names:
            raise ValueError(f"{operator}: wanted has {name!r}, expected names among {names}")
    return [name in chosen for name in names]
