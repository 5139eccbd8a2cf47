"""What follows from a table of options on PyTorch: the schema, autocast, and what autograd hears of."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from seqkern._options import Table
from seqkern._torch.dispatch import autocast
from seqkern._torch.forms import FORMS, Slots
from seqkern._torch.registration import Derivative, Operator, join_tensors, record, split_tensors
from seqkern._types import Options

_IMMUTABLE = frozenset({type(None), bool, int, float, str})


class _Slot(NamedTuple):
    declaration: str
    default: Any
    has_gradient: bool

    @property
    def is_added(self) -> bool:
        return "=" in self.declaration


class Schema:
    """A table's options as slots: the tensors that have a gradient, the others, and last all that was added later."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._splits, self._joins = [], []
        slots: list[_Slot] = []
        for row in table.rows:
            form, subject, start = FORMS[row.kind], f"{table.operator}: {row.name}", len(slots)
            text = form.declarations.format(row.name)
            declarations = _items(text.replace("?", "") if row.required else text)
            for declaration, default in zip(declarations, form.split(subject, row.default), strict=True):
                suffix = f"={default!r}" if row in table.added and "=" not in declaration else ""
                slots.append(_Slot(declaration + suffix, default, row.has_gradient and len(slots) == start))
            self._splits.append((form.split, subject))
            self._joins.append((form.join, start, len(slots)))
        ranks = [2 if slot.is_added else 0 if slot.has_gradient else 1 for slot in slots]
        self._order = sorted(range(len(slots)), key=ranks.__getitem__)
        self._inverse = [self._order.index(place) for place in range(len(slots))]
        self.slots = [slots[place] for place in self._order]

    def flatten(self, options: Options) -> Slots:
        """Fill the slots from a caller's options."""
        values: list[Any] = []
        for (split, subject), option in zip(self._splits, options, strict=True):
            values += split(subject, option)
        return tuple([values[place] for place in self._order])

    def unflatten(self, slots: Sequence[Any]) -> Options:
        """Undo `flatten`."""
        values = [slots[place] for place in self._inverse]
        return tuple([join(*values[start:end]) if join else values[start] for join, start, end in self._joins])

    def autocast(self, options: Options) -> Options:
        """Convert the tensors among the options as autocast asks."""
        return tuple(
            [
                value if row.autocast == "never" else autocast(value, keep_float32=row.autocast != "always")
                for row, value in zip(self.table.rows, options, strict=True)
            ]
        )

    def hold(self, options: Options) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return the tensors to save for a backward, and the rest in a form that the caller cannot change."""
        if _IMMUTABLE.issuperset(map(type, options)):
            return (), options
        return split_tensors(self.flatten(options))

    def restore(self, tensors: Sequence[Any], rest: Any) -> Options:
        """Undo `hold`."""
        return self.unflatten(join_tensors(tensors, rest)) if tensors else rest


class OperatorWithOptions:
    """An `Operator` that is called, run, faked and differentiated with a tuple of options as its last argument.

    The schema has `inputs`, the options' slots and `extras`, then the slots that were added later. A derivative deals
    in the gradients of the inputs, followed by those of the options that have one.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        *,
        inputs: str,
        options: Schema,
        extras: str = "",
        results: str,
        derivative: Derivative | None = None,
    ) -> None:
        self._options, self._derivative = options, derivative
        first = [slot.declaration for slot in options.slots if not slot.is_added]
        added = [slot for slot in options.slots if slot.is_added]
        declarations = [*_items(inputs), *first, *_items(extras), *(slot.declaration for slot in added)]
        self._inputs, self._first, self._extras = len(_items(inputs)), len(first), len(_items(extras))
        self._defaults = (None,) * (len(declarations) - len(added)) + tuple(slot.default for slot in added)
        self._differentiable = [
            *range(self._inputs),
            *(declarations.index(slot.declaration) for slot in options.slots if slot.has_gradient),
        ]
        self._flat = Operator(
            name,
            lambda *flat: run(*self._unflatten(flat)),
            lambda *flat: fake(*self._unflatten(flat)),
            schema=f"({', '.join(declarations)}) -> {results}",
            derivative=derivative and self._flattened(derivative),
        )

    def __call__(self, *arguments: Any) -> Any:
        """Run through the dispatcher."""
        return self._flat(*self.flatten(*arguments))

    def record(self, results: Any, inputs: tuple[Any, ...], options: Options) -> Any:
        """Give a gradient to results that the native module has made."""
        differentiable = (*inputs, *map(options.__getitem__, self._options.table.differentiable))
        return record(self._derivative, results, (*inputs, options), differentiable)

    def flatten(self, *arguments: Any) -> Slots:
        """Return the registered operator's arguments for (*inputs, *extras, options)."""
        slots = self._options.flatten(arguments[-1])
        return *arguments[: self._inputs], *slots[: self._first], *arguments[self._inputs : -1], *slots[self._first :]

    def _unflatten(self, flat: Sequence[Any]) -> tuple[Any, ...]:
        flat = (*flat, *self._defaults[len(flat) :])  # The dispatcher leaves out last arguments at their defaults.
        start = self._inputs + self._first
        end = start + self._extras
        return *flat[: self._inputs], *flat[start:end], self._options.unflatten(flat[self._inputs : start] + flat[end:])

    def _flattened(self, derivative: Derivative) -> Derivative:
        def find(saved: Any, others: Any, needed: Sequence[bool], *gradients: Any) -> list[Any]:
            wanted = [place < len(needed) and needed[place] for place in self._differentiable]
            found = dict(zip(self._differentiable, derivative.find(saved, others, wanted, *gradients), strict=False))
            return [found.get(place) for place in range(len(needed))]

        return derivative._replace(
            keep=lambda flat, results: derivative.keep(self._unflatten(flat), results), find=find
        )


def _items(declarations: str) -> list[str]:
    return declarations.split(", ") if declarations else []
