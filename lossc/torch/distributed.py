"""Splits one dimension of a call across the processes of a `torch.distributed` group."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from lossc.errors import InputError
from lossc.runtime.algebra import FOLDS


@dataclass(frozen=True)
class Shard:
    """Says that each process of `group` holds a share of the dimension `dim`, in rank order.

    Every process must make the same call. Arrays that have the dimension, results too, are that
    process's share. All others are whole, and the same on every process.
    """

    dim: str
    group: Any = None  # the default group

    @property
    def rank(self) -> int:
        return int(dist.get_rank(self.group))

    def _gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(parts, own, self.group)
        return parts

    def exchange(self, numbers: list[int], like: Any) -> list[list[int]]:
        if not isinstance(like, torch.Tensor):
            raise InputError("'shard' needs PyTorch tensors")
        if not dist.is_initialized():
            raise InputError(
                "'shard' needs a process group: call torch.distributed.init_process_group"
            )
        if self.rank < 0:
            raise InputError("this process is not in the group of 'shard'")
        own = torch.tensor(numbers, dtype=torch.int64, device=like.device)
        return [part.tolist() for part in self._gather(own)]

    def merge(self, array: Any, op: str) -> Any:
        own = array.detach().clone(memory_format=torch.contiguous_format)
        if op == "sum":
            dist.all_reduce(own, group=self.group)
            return own
        # The backends' own maxima do not agree on NaN.
        joined: torch.Tensor = functools.reduce(getattr(torch, FOLDS[op]), self._gather(own))
        return joined
