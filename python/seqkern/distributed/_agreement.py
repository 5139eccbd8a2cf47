"""Makes a bad call fail on every rank alike. A rank that raised alone would leave the others waiting for it."""

from hashlib import blake2b
from typing import Self, TypeVar

import torch
import torch.distributed as dist

from seqkern.distributed._group import Group

_T = TypeVar("_T")
_ERRORS = (NotImplementedError, TypeError, ValueError, MemoryError)


class Agreement:
    """Surrounds a call's checks. At the end all ranks compare `terms`, and raise what any of them has raised.

    A good call costs one gather of four numbers. What it does then depends on the other ranks, so it is never traced.
    """

    def __init__(self, operator: str, group: Group) -> None:
        self._operator, self._group = operator, group
        self.terms: dict[str, object] = {"the operator": operator}
        """What must print the same on every rank, by name."""
        self.own_lengths = (0, 0)
        """How many queries and keys this rank has."""
        self.q_lengths: tuple[int, ...] = ()
        self.k_lengths: tuple[int, ...] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and not isinstance(error, Exception):
            return
        terms = {name: str(value) for name, value in self.terms.items()}
        digest = int.from_bytes(blake2b(repr(terms).encode(), digest_size=8).digest(), signed=True)
        own = torch.tensor([error is not None, digest, *self.own_lengths], device="cpu")
        failures, digests, q_lengths, k_lengths = self._group.all_gather(own).T.tolist()
        if any(failures):
            raise self._failure(failures.index(1), error) from error
        if len(set(digests)) > 1:
            raise self._disagreement(terms)
        self.q_lengths, self.k_lengths = tuple(q_lengths), tuple(k_lengths)

    def _failure(self, rank: int, error: Exception | None) -> Exception:
        kind = next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError)
        kind, message = self._gather((kind, str(error).removeprefix(f"{self._operator}: ")))[rank]
        return kind(f"distributed.{self._operator}: on rank {rank}, {message}")

    def _disagreement(self, own_terms: dict[str, str]) -> ValueError:
        everyone = self._gather(own_terms)
        first = everyone[0]
        # Operators differ in the first term, so a name that another rank lacks is never reached.
        name, rank = next(
            (name, rank) for name in first for rank, terms in enumerate(everyone) if terms[name] != first[name]
        )
        return ValueError(
            f"distributed.{first['the operator']}: {name} is {everyone[rank][name]} on rank {rank} and "
            f"{first[name]} on rank 0, expected the same on all ranks"
        )

    def _gather(self, value: _T) -> list[_T]:
        values = [value] * self._group.size
        dist.all_gather_object(values, value, self._group.handle)
        return values
