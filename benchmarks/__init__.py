import os

# PyTorch reads this as it loads. Without it, page faults can triple its time on the CPU.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
