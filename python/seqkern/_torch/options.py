"""What follows from a table of options on PyTorch: the schema, autocast, and what autograd hears of."""

from collections.abc import Callable, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

from seqkern import _native
from seqkern._options import Table
from seqkern._torch.arguments import join_tensors, split_tensors
from seqkern._torch.dispatch import autocast
from seqkern._torch.flops import FLOPS
from seqkern._torch.forms import FORMS
from seqkern._torch.private import teach_flop_counters
from seqkern._torch.registration import NO_RULES, Derivative, Operator, Rules, record
from seqkern._types import Options

_IMMUTABLE = frozenset({bool, int, float, str})

# The parts of a registered operator's arguments, in their order.
_INPUT, _DIFFERENTIABLE, _PLAIN, _EXTRA, _ADDED = range(5)


class _Slot(NamedTuple):
    declaration: str
    part: int
    default: Any = None
    has_gradient: bool = False


class Schema:
    """A table's options as slots, which hold only what a registered operator can take."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.slots: list[_Slot] = []
        self._forms = [(FORMS[row.kind], f"{table.operator}: {row.name}") for row in table.rows]
        self._joined = []
        starts = []
        for place, (row, (form, subject)) in enumerate(zip(table.rows, self._forms, strict=True)):
            starts.append(start := len(self.slots))
            text = form.declarations.format(row.name)
            declarations = _items(text.replace("?", "") if row.required else text)
            for declaration, default in zip(declarations, form.split(subject, row.default), strict=True):
                suffix = f"={default!r}" if row in table.added and "=" not in declaration else ""
                has_gradient = row.has_gradient and len(self.slots) == start
                part = _ADDED if "=" in declaration + suffix else _DIFFERENTIABLE if has_gradient else _PLAIN
                self.slots.append(_Slot(declaration + suffix, part, default, has_gradient))
            if form.join:
                self._joined.append((place, form.join, slice(start, len(self.slots))))
        self._first_slots = itemgetter(*starts)

    def split(self, options: Options) -> list[Any]:
        """Fill the slots from a caller's options."""
        slots: list[Any] = []
        for (form, subject), value in zip(self._forms, options, strict=True):
            slots += form.split(subject, value)
        return slots

    def join(self, slots: Sequence[Any]) -> Options:
        """Undo `split`."""
        options = list(self._first_slots(slots))
        for place, join, span in self._joined:
            options[place] = join(*slots[span])
        return tuple(options)

    def as_tensors(self, options: Options) -> Options:
        """Turn the lists and the other libraries' arrays among the options into tensors."""
        pairs = (
            (form, form.split(subject, value)) for (form, subject), value in zip(self._forms, options, strict=True)
        )
        return tuple(form.join(*slots) if form.join else slots[0] for form, slots in pairs)

    def autocast(self, options: Options) -> Options:
        """Convert the tensors among the options as autocast asks."""
        converted = list(options)
        for place, keeps_float32 in self.table.autocast:
            converted[place] = autocast(options[place], keep_float32=keeps_float32)
        return tuple(converted)

    def hold(self, options: Options) -> tuple[list[Any], Sequence[Any]]:
        """Return the tensors to save for a backward, and the rest in a form that the caller cannot change."""
        if _native.are_scalars(options):
            return [], options
        tensors, rest = [], options
        for place, value in enumerate(options):
            if value is None or type(value) in _IMMUTABLE or value is self.table.rows[place].default:
                continue
            form, subject = self._forms[place]
            own, others = split_tensors(form.split(subject, value))
            tensors += own
            rest = (*rest[:place], others, *rest[place + 1 :])
        return tensors, rest

    def restore(self, tensors: Sequence[Any], rest: Any) -> Options:
        """Undo `hold`, which has left a list in the place of each option that it split."""
        if not tensors:
            return tuple(rest)
        options, saved = list(rest), iter(tensors)
        for place, others in enumerate(rest):
            if isinstance(others, list):
                slots, join = join_tensors([*islice(saved, len(others))], others), self._forms[place][0].join
                options[place] = join(*slots) if join else slots[0]
        return tuple(options)


class OperatorWithOptions:
    """An `Operator` that is called, run, faked and differentiated on (*inputs, *extras, options).

    Its schema has the inputs, the options' slots (first those with a gradient), the extras, and last all that was added
    later. A derivative deals in the gradients of the inputs, the extra tensors, and the options that have one.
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
        rules: Rules = NO_RULES,
    ) -> None:
        self._options, self._derivative, self._flops = options, derivative, FLOPS.get(name)
        leading = [_Slot(declaration, _INPUT, has_gradient=True) for declaration in _items(inputs)]
        leading += [_Slot(extra, _EXTRA, has_gradient=extra.startswith("Tensor")) for extra in _items(extras)]
        slots = [*leading, *options.slots]
        self._order = sorted(range(len(slots)), key=lambda index: slots[index].part)
        places = [self._order.index(index) for index in range(len(slots))]
        self._leading, self._unordered = len(leading), itemgetter(*places)
        self._defaults = tuple(slots[index].default for index in self._order)
        self._differentiable = [place for place, slot in zip(places, slots, strict=True) if slot.has_gradient]
        self._flat = Operator(
            name,
            lambda *flat: run(*self._unflatten(flat)),
            lambda *flat: fake(*self._unflatten(flat)),
            schema=f"({', '.join(slots[index].declaration for index in self._order)}) -> {results}",
            derivative=derivative and self._flattened(derivative),
            rules=self._flattened_rules(rules),
        )

    def __call__(self, *arguments: Any) -> Any:
        """Run through the dispatcher."""
        if self._flops:
            teach_flop_counters(self._flat.name, self._count_flops)
        return self._flat(*self.flatten(*arguments))

    def record(self, results: Any, inputs: tuple[Any, ...], options: Options) -> Any:
        """Give a gradient to results that the native module has made."""
        differentiable = inputs
        for place in self._options.table.differentiable:
            differentiable += (options[place],)
        return record(self._derivative, results, (*inputs, options), differentiable)

    def flatten(self, *arguments: Any) -> list[Any]:
        """Return the registered operator's arguments."""
        slots = [*arguments[:-1], *self._options.split(arguments[-1])]
        return [slots[index] for index in self._order]

    def _unflatten(self, flat: Sequence[Any]) -> tuple[Any, ...]:
        # The dispatcher leaves out last arguments that have their defaults.
        slots = self._unordered(tuple(flat) + self._defaults[len(flat) :])
        return *slots[: self._leading], self._options.join(slots[self._leading :])

    def _count_flops(self, *flat: Any, out_val: Any) -> int:
        return self._flops(out_val, *self._unflatten(flat)) if self._flops else 0

    def _flattened_rules(self, rules: Rules) -> Rules:
        pieces, whole, fold = rules
        return Rules(
            pieces and (lambda *flat: pieces(*self._unflatten(flat))),
            whole and (lambda *flat: whole(*self._unflatten(flat))),
            fold and (lambda _, samples, *flat: fold(self, samples, *self._unflatten(flat))),
        )

    def _flattened(self, derivative: Derivative) -> Derivative:
        def keep(flat: Sequence[Any], results: Any) -> Any:
            return derivative.keep(self._unflatten(flat), results)

        def find(saved: Any, others: Any, needed: Sequence[bool], *gradients: Any) -> list[Any]:
            wanted = [place < len(needed) and needed[place] for place in self._differentiable]
            found = dict(zip(self._differentiable, derivative.find(saved, others, wanted, *gradients), strict=False))
            return [found.get(place) for place in range(len(needed))]

        return Derivative(keep, find, derivative.takes_none)


def _items(declarations: str) -> list[str]:
    return declarations.split(", ") if declarations else []
