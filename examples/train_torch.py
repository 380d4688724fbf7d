"""Trains one small network twice: with PyTorch's cross-entropy, and with lossc's."""

import torch
from sklearn.datasets import load_digits

from lossc import losses

images, labels = map(torch.tensor, load_digits(return_X_y=True))


def train(criterion):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Tanh(), torch.nn.Linear(32, 10))
    optimiser, curve = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(60):
        loss = criterion(model(images.float() / 16), labels, label_smoothing=0.1)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    return torch.tensor(curve)


ours, native = train(losses.cross_entropy), train(torch.nn.functional.cross_entropy)
print(f"loss {ours[0]:.4f} -> {ours[-1]:.4f}; largest gap {(ours - native).abs().max():.1e}")
