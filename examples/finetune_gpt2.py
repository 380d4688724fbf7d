"""Fine-tunes distilgpt2 for a few steps, with its own loss and with `linear_cross_entropy`.

Needs `transformers`, and downloads the model (350 MB) on the first run.
"""

import argparse
import multiprocessing
import os
import resource
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lossc import losses

MODEL = "distilbert/distilgpt2"


def fused(model, tokens):
    hidden = model.transformer(tokens).last_hidden_state
    return losses.linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, tokens[:, 1:])


def own(model, tokens):
    return model(tokens, labels=tokens).loss


def train(criterion, steps, batch):
    text = "\n".join(topics.values())[: 2000 * steps * batch]  # Python's own reference manual
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)
    batches = tokens.input_ids[0, : steps * batch * 256].view(steps, batch, 256)
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()  # no dropout, so runs compare
    optimiser, curve = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for each in batches:
        loss = criterion(model, each)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        curve.append(loss.item())
    return curve, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts KiB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=4, help="sequences of 256 tokens")
    arguments = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "1048576"  # or the peak counts what glibc hoards
    for criterion in (own, fused):  # a process each, so that each has its own peak
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            curve, peak = pool.submit(train, criterion, arguments.steps, arguments.batch).result()
        print(
            f"{criterion.__name__:5}  losses {' '.join(f'{x:.5f}' for x in curve)}  peak {peak:.0f} MiB"
        )
