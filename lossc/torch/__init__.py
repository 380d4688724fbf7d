"""lossc inside PyTorch. Calling a loss on tensors needs nothing from here."""

from lossc.torch import functional
from lossc.torch.compare import Comparison, compare
from lossc.torch.distributed import Shard
from lossc.torch.module import LossModule

__all__ = ["Comparison", "LossModule", "Shard", "compare", "functional"]
