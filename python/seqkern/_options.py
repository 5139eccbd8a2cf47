"""How an operator's options are described, for the native module and for any framework."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from seqkern._types import Options


class Kind(Enum):
    """What a caller may pass for an option, besides None."""

    ARRAY = auto()
    ROWS = auto()  # An array, or lists that may be nested.
    INTEGERS = auto()  # An array or a list.
    REALS = auto()  # A number, an array or a list.
    REAL_VECTOR = auto()  # An array or a list.
    FACTORS = auto()  # As REALS, but never None.
    OFFSETS = auto()  # An integer, an array or a list, and never None.
    OFFSET = auto()  # An integer, or an array of one.
    POSITIONS = auto()  # An integer, an array, a list or "last".
    WINDOW = auto()  # An integer, or (left, right).
    SIZES = auto()  # An integer, or a pair of them.
    FLAG = auto()  # None is False.
    OPTIONAL_FLAG = auto()
    REAL = auto()
    INTEGER = auto()
    AXIS = auto()
    DTYPE = auto()  # An index into DTYPE_NAMES.
    TEXT = auto()
    DROPOUT = auto()
    MASKED_DROPOUT = auto()
    BLOCKED = auto()
    POST_OPS = auto()


class Option(NamedTuple):
    """A row of a table."""

    name: str
    kind: Kind
    required: bool = False
    has_gradient: bool = False
    autocast: Literal["never", "always", "unless float32"] = "never"

    default: Any = None
    """Also what a program gets that was saved before the option was added."""

    forward_only: bool = False
    """Whether a call that has the option has no backward."""


class Table:
    """An operator's options, in the order of the tuple that its public functions build.

    Saved programs depend on the order of the rows. So a new one goes at the end of `added`. `computed` names the
    options whose gradients the native backward gives, after those of its other inputs.
    """

    def __init__(
        self, operator: str, *first: Option, added: Sequence[Option] = (), computed: Sequence[str] = ()
    ) -> None:
        self.operator, self.rows, self.added = operator, (*first, *added), tuple(added)
        self.names = tuple(row.name for row in self.rows)
        self.defaults = {row.name: row.default for row in self.rows}
        self.places = {name: place for place, name in enumerate(self.names)}
        self.differentiable = tuple(self.places[row.name] for row in self.rows if row.has_gradient)
        self.computed = tuple(computed)
        self.forward_only = tuple(self.places[row.name] for row in self.rows if row.forward_only)
        converted = [row for row in self.rows if row.autocast != "never"]
        self.autocast = tuple((self.places[row.name], row.autocast == "unless float32") for row in converted)

    def make(self, **given: Any) -> Options:
        """Return options that have their defaults, but for those given."""
        return tuple({**self.defaults, **given}.values())

    def get(self, options: Options, name: str) -> Any:
        """Return one option's value."""
        return options[self.places[name]]

    def replace(self, options: Options, **changes: Any) -> Options:
        """Return the options with some of them changed."""
        values = list(options)
        for name, value in changes.items():
            values[self.places[name]] = value
        return tuple(values)
