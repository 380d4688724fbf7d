"""Values and gradients against PyTorch's own losses, in float64."""

import inspect
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import assert_close

import lossc
from lossc import losses
from lossc.torch import functional

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REDUCTIONS = ("none", "sum", "mean")


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def unit(*shape):
    return torch.rand(shape, dtype=torch.float64)


def signs(*shape):
    return normal(*shape).sign()


def labels(classes, *shape):
    return torch.randint(classes, shape)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("reduction", [*REDUCTIONS, "batchmean"])
@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
@pytest.mark.in_turns
def test_every_rank_and_axis(name, reduction, backend):
    smoothing = {"label_smoothing": 0.1} if name == "cross_entropy" else {}
    for rank in range(1, 6):
        for axis in range(-rank, rank):
            x = normal(*(9, 3, 2, 5, 34)[-rank:]).requires_grad_()
            rows = x.movedim(axis, -1)
            classes = rows.shape[-1]
            y, w = labels(classes, *rows.shape[:-1]), unit(classes)
            y.view(-1)[1::4] = -100
            flat = rows.reshape(-1, classes), y.view(-1), w
            own = "sum" if reduction == "batchmean" else reduction
            wanted = getattr(F, name)(*flat, reduction=own, **smoothing)
            wanted = wanted.view(y.shape) if reduction == "none" else wanted
            wanted = wanted / len(y) if reduction == "batchmean" and y.ndim else wanted
            upstream = normal(*wanted.shape)
            (gradient,) = torch.autograd.grad(wanted, x, upstream)
            found = backend(
                getattr(losses, name).value_and_grad,
                *(tensor.detach().numpy() for tensor in (x, y, w)),
                axis=axis,
                reduction=reduction,
                cotangent=upstream.numpy(),
                **smoothing,
            )
            assert_close(found, (wanted.detach().numpy(), gradient.numpy()))


@pytest.mark.parametrize("name", ["binary_cross_entropy_with_logits", "kl_div", "mse_loss"])
def test_elementwise_losses_at_every_rank(name, backend):
    for rank, reduction in itertools.product(range(6), REDUCTIONS):
        shape = (2, 3, 1, 5, 7)[:rank]
        x, y = normal(*shape).requires_grad_(), unit(*shape)
        wanted = getattr(F, name)(x, y, reduction=reduction)
        wanted.sum().backward()
        found = backend(
            getattr(losses, name).value_and_grad, x.detach().numpy(), y.numpy(), reduction=reduction
        )
        assert_close(found, (wanted.detach().numpy(), x.grad.numpy()))


def test_cross_entropy_options_and_outputs(backend):
    x, y, w = (5 * normal(6, 40)).requires_grad_(), labels(40, 6), unit(40)
    y[0], y[1] = 3, x[1].argmax()
    z = 7 * torch.tanh(x / 7)
    lse, kept = z.logsumexp(1), y != 3
    wanted = F.cross_entropy(z, y, w, ignore_index=3, label_smoothing=0.2)
    wanted = wanted + 0.01 * (lse**2)[kept].sum() / w[y][kept].sum()
    wanted.backward()
    outputs = {"log_prob": z.log_softmax(1), "softmax": z.softmax(1), "lse": lse}
    outputs["entropy"] = torch.distributions.Categorical(logits=z).entropy()
    outputs["accuracy"] = (x.argmax(1) == y).double()
    arrays = x.detach().numpy(), y.numpy(), w.numpy()
    found = backend(
        losses.cross_entropy.value_and_grad, *arrays, 3, 0.2, 0.01, 7, outputs=tuple(outputs)
    )
    assert_close(
        found, (wanted.item(), x.grad.numpy(), {n: v.detach().numpy() for n, v in outputs.items()})
    )


# For each function: what makes its positional arguments, and the options to try.
CASES = {
    "cross_entropy": (
        lambda: (normal(4, 5, 3), labels(5, 4, 3)),
        [{"weight": unit(5), "ignore_index": 2, "label_smoothing": 0.3}],
    ),
    "cross_entropy soft": (
        lambda: (normal(4, 5, 3), unit(4, 5, 3)),
        [{"weight": unit(5), "label_smoothing": 0.3}],
    ),
    "cross_entropy unbatched": (lambda: (normal(5), labels(5)), []),
    "nll_loss": (lambda: (normal(9, 5), labels(5, 9)), [{"weight": unit(5), "ignore_index": 1}]),
    "binary_cross_entropy": (lambda: (unit(4, 3), unit(4, 3)), [{"weight": unit(3)}]),
    "binary_cross_entropy_with_logits": (
        lambda: (9 * normal(4, 3), unit(4, 3)),
        [{"weight": unit(4, 1), "pos_weight": unit(3)}],
    ),
    "kl_div": (
        lambda: (normal(4, 3), unit(4, 3)),
        [{"log_target": True}, {"reduction": "batchmean"}],
    ),
    "l1_loss": (lambda: (normal(4, 3), normal(3)), [{"weight": unit(4, 3)}]),
    "mse_loss": (lambda: (normal(4, 1), normal(4)), [{"size_average": False}, {"reduce": False}]),
    "huber_loss": (lambda: (normal(4, 3), normal(4, 3)), [{"delta": 0.4, "weight": unit(4, 3)}]),
    "smooth_l1_loss": (lambda: (normal(4, 3), normal(4, 3)), [{"beta": 0.4}, {"beta": 0.0}]),
    "poisson_nll_loss": (
        lambda: (unit(4, 3), 4 * unit(4, 3)),
        [{"full": True}, {"log_input": False, "eps": 0.1}],
    ),
    "gaussian_nll_loss": (
        lambda: (normal(4, 3), normal(4, 3), unit(4)),
        [{"full": True, "eps": 0.5}],
    ),
    "soft_margin_loss": (lambda: (normal(4, 3), signs(4, 3)), []),
    "hinge_embedding_loss": (lambda: (normal(4, 3), signs(4, 3)), [{"margin": 0.3}]),
    "margin_ranking_loss": (lambda: (normal(9), normal(9), signs(9)), [{"margin": 0.3}]),
    "cosine_embedding_loss": (lambda: (normal(9, 4), normal(9, 4), signs(9)), [{"margin": -0.3}]),
    "triplet_margin_loss": (
        lambda: (normal(9, 4), normal(9, 4), normal(9, 4)),
        [{"p": 1}, {"p": 2.5, "swap": True, "margin": 0.5, "eps": 0.01}, {"p": np.inf}],
    ),
    "multi_margin_loss": (
        lambda: (normal(9, 4), labels(4, 9)),
        [{"p": 2, "margin": 0.5, "weight": unit(4)}],
    ),
    "multilabel_soft_margin_loss": (lambda: (normal(9, 4), unit(9, 4)), [{"weight": unit(4)}]),
    "multilabel_margin_loss": (lambda: (normal(9, 5), labels(6, 9, 5) - 1), []),
}


@pytest.mark.parametrize("case", CASES)
def test_functional_is_a_drop_in(case, request):
    name, (make, variations) = case.split()[0], CASES[case]
    ours, theirs = getattr(functional, name), getattr(F, name)
    described = (
        [(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()]
        for f in (ours, theirs)
    )
    assert next(described) == next(described)
    in_turn = REDUCTIONS[list(CASES).index(case) % len(REDUCTIONS)]
    reductions = REDUCTIONS if request.config.getoption("--thorough") else [in_turn]
    trials = [{"reduction": reduction} for reduction in reductions]
    for options in trials + variations + [{"reduction": "none"} | v for v in variations[:1]]:
        inputs = make()
        leaves = [
            x.requires_grad_() for x in inputs if x.is_floating_point() and x.abs().ne(1).all()
        ]
        values = [f(*inputs, **options) for f in (ours, theirs)]
        upstream = normal(*values[1].shape)
        torch.testing.assert_close(*values, rtol=1e-10, atol=1e-12)
        gradients = [torch.autograd.grad(value, leaves, upstream) for value in values]
        torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-11)


def test_functional_has_every_loss_that_both_have():
    shared = {name for name in losses.__all__ if hasattr(F, name)}
    assert shared <= set(dir(functional))


def test_the_drop_in_refuses_shapes_that_pytorch_refuses():
    with pytest.raises(lossc.InputError, match="target"):
        functional.binary_cross_entropy_with_logits(normal(4, 1), unit(4))


def test_the_drop_in_refuses_a_broadcast_that_pytorch_reads_otherwise():
    thin, wide = normal(4, 1), normal(4, 3)
    for name, arguments in [
        ("cosine_embedding_loss", (thin, wide, signs(4))),
        ("triplet_margin_loss", (thin, thin, wide)),
        ("multilabel_soft_margin_loss", (thin, unit(4))),
    ]:
        with pytest.raises(lossc.InputError, match=r"\(4, 1\)"):
            getattr(functional, name)(*arguments)


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("options", [{"size_average": 0}, {"reduce": 0}, {"p": 2.0}])
def test_the_drop_in_takes_numbers_as_loosely_as_pytorch(options):
    for x, y in [(normal(4, 3), labels(3, 4)), (normal(1, 3), labels(3, 1)[0])]:
        found, wanted = (module.multi_margin_loss(x, y, **options) for module in (functional, F))
        torch.testing.assert_close(found, wanted)


def by_hand(name, *inputs, **options):
    s, t = inputs[0], inputs[-1]
    if name == "sigmoid_focal_loss":
        miss = t * (1 - s.sigmoid()) + (1 - t) * s.sigmoid()
        entropy = F.binary_cross_entropy_with_logits(s, t, reduction="none")
        return (0.25 * t + 0.75 * (1 - t)) * miss ** options["gamma"] * entropy
    if name in ("jsd_loss", "distillation_loss"):
        p, q = (t / 2).softmax(-1), (s / 2).softmax(-1)
        m = 0.3 * p + 0.7 * q
        jsd = 0.3 * p * (p / m).log() + 0.7 * q * (q / m).log()
        return (jsd if name == "jsd_loss" else p * (p / q).log()).sum(-1)
    if name == "dice_loss":
        p, g = s.softmax(1).flatten(2), F.one_hot(t.flatten(1), s.shape[1]).mT
        return 1 - (2 * (p * g).sum(2) + 1e-5) / (p.sum(2) + g.sum(2) + 1e-5)
    if name == "listmle_loss":
        return (s.flip(-1).logcumsumexp(-1).flip(-1) - s).sum(-1)
    return -torch.distributions.NegativeBinomial(t, logits=s - t.log()).log_prob(inputs[1])


@pytest.mark.parametrize(
    ("name", "make", "options"),
    [
        ("sigmoid_focal_loss", lambda: (normal(50), unit(50)), {"gamma": 1.7}),
        ("jsd_loss", lambda: (normal(3, 70), normal(3, 70)), {"beta": 0.3, "temperature": 2}),
        ("distillation_loss", lambda: (normal(3, 70), normal(3, 70)), {"temperature": 2}),
        ("dice_loss", lambda: (normal(2, 3, 9, 11), labels(3, 2, 9, 11)), {}),
        ("listmle_loss", lambda: (normal(3, 70),), {}),
        ("negative_binomial_loss", lambda: (normal(9), labels(20, 9).double(), 1 + unit(9)), {}),
    ],
)
@pytest.mark.in_turns
def test_losses_that_people_write_by_hand(name, make, options, backend):
    inputs = make()
    wanted = by_hand(name, inputs[0].requires_grad_(), *inputs[1:], **options)
    wanted.sum().backward()
    arrays = [x.detach().numpy() for x in inputs]
    found = backend(getattr(losses, name).value_and_grad, *arrays, reduction="none", **options)
    assert_close(found, (wanted.detach().numpy(), inputs[0].grad.numpy()))
