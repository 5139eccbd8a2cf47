"""The few things that the operators ask of a process group."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Message = tuple[int, Tensor]
"""A peer's rank in the group, and what to send to it or where to put what it sends."""


class Transfer(NamedTuple):
    """Messages on their way."""

    works: list[dist.Work]
    operations: list[dist.P2POp]  # Keeps the buffers alive.
    arrivals: list[tuple[Tensor, Tensor]]  # Each destination, and the buffer that stands in for it.

    def wait(self) -> None:
        """Wait until all have left and arrived. With NCCL it is the current stream that waits, not the host."""
        while self.works:
            self.works.pop().wait()
        for destination, buffer in self.arrivals:
            if buffer is not destination:
                destination.copy_(buffer)
        self.operations.clear()
        self.arrivals.clear()


class Group:
    """A process group, for tensors of any strides on any device."""

    def __init__(self, operator: str, handle: dist.ProcessGroup | None) -> None:
        if not isinstance(handle, dist.ProcessGroup | None) and handle != dist.GroupMember.NON_GROUP_MEMBER:
            kind = type(handle).__name__
            raise TypeError(f"distributed.{operator}: group is of type {kind}, expected a ProcessGroup or None")
        self.handle = handle
        self.rank, self.size = dist.get_rank(handle), dist.get_world_size(handle)
        if self.rank < 0:
            raise ValueError(f"distributed.{operator}: group does not include this process, expected one that does")
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(handle).split(","))

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Stack every rank's tensor along a new first dimension."""
        own = tensor.to(self._carrier(tensor)).contiguous()
        stack = own.new_empty((self.size, *own.shape))
        if own.numel():
            dist.all_gather(list(stack), own, self.handle)
        return stack.to(tensor.device)

    def all_reduce(self, tensor: Tensor, operation: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Tensor:
        """Combine every rank's tensor, which may be overwritten."""
        total = tensor.to(self._carrier(tensor)).contiguous()
        if total.numel():
            dist.all_reduce(total, operation, self.handle)
        return total.to(tensor.device)

    def connect(self, like: Tensor) -> None:
        """Prepare for exchanges that leave some ranks out. NCCL sets a group up in its first call, which needs all."""
        if self._carrier(like).type != "cpu":
            self.all_reduce(like.new_zeros(1, dtype=torch.float32))

    def exchange(self, sends: Iterable[Message], receives: Iterable[Message]) -> Transfer:
        """Start to send and to receive. Two ranks must list the messages between them in the same order."""
        operations, arrivals = [], []
        for peer, tensor in receives:
            if tensor.numel():
                carrier = self._carrier(tensor)
                is_direct = tensor.device == carrier and tensor.is_contiguous()
                buffer = tensor if is_direct else tensor.new_empty(tensor.shape, device=carrier)
                arrivals.append((tensor, buffer))
                operations.append(dist.P2POp(dist.irecv, buffer, group=self.handle, group_peer=peer))
        for peer, tensor in sends:
            if tensor.numel():
                buffer = tensor.detach().resolve_neg().contiguous().to(self._carrier(tensor))
                operations.append(dist.P2POp(dist.isend, buffer, group=self.handle, group_peer=peer))
        return Transfer(dist.batch_isend_irecv(operations) if operations else [], operations, arrivals)

    def _carrier(self, tensor: Tensor) -> torch.device:
        """Return where a tensor must be to travel: gloo sends only from the host, and NCCL only from the GPU."""
        if self._backends.get(tensor.device.type, "gloo") != "gloo":
            return tensor.device
        return torch.device("cpu") if "cpu" in self._backends else torch.device("cuda", torch.cuda.current_device())
