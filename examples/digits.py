"""Compiles a spec, imports the package, and trains a classifier on scikit-learn's digits."""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

with tempfile.TemporaryDirectory() as folder:
    spec = Path(__file__).with_name("poly.loss")
    command = ["lossc", "compile", str(spec), "-o", folder, "--dtype", "float32"]
    print("$", *command, flush=True)
    subprocess.run([sys.executable, "-m", *command], check=True)
    sys.path.insert(0, folder)
    poly = importlib.import_module("poly").poly

    images, labels = load_digits(return_X_y=True)
    features = np.column_stack([images / 16, np.ones(len(images))]).astype(np.float32)
    x, x_held, y, y_held = train_test_split(features, labels, random_state=0, stratify=labels)
    weights = np.zeros((x.shape[1], 10), np.float32)
    for step in range(501):
        loss, gradient = poly.value_and_grad(x @ weights, y)
        weights -= x.T @ gradient
        if step % 100 == 0:
            accuracy = np.mean((x_held @ weights).argmax(1) == y_held)
            print(f"step {step:3}  loss {loss:.4f}  held-out accuracy {accuracy:.3f}")
