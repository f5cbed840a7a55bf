"""Checks long sums of nearly constant numbers, which all round the same way, on any device."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.support import build, together


def plain(*shape):
    """Returns a tensor like a scanned page: 0.7 everywhere, and 0.1 in every 50th row."""
    x = torch.full(shape, 0.7)
    x.view(-1, shape[-1] if len(shape) > 1 else 1)[::50] = 0.1
    return x


def tent(*shape):
    """Returns scores that have one peak in each row, and are otherwise equal."""
    return plain(*shape).index_fill(-1, torch.tensor(0), 1.3)


def constant(layer):
    nn.init.constant_(layer.weight, 0.37)
    return layer


def reductions(n):
    """Returns functions with their inputs. Each sum has about `n` terms."""
    side = int(n**0.5)
    return {
        "sum": (torch.sum, plain(n // 4, 4)),
        "mean of rows": (lambda x: x.mean(1), plain(3, n + 3)),
        "mean of columns": (lambda x: x.mean(0, keepdim=True), plain(n, 3)),
        "axes that lie apart": (lambda x: x.sum((0, 2)), plain(side, 2, side + 1)),
        "variance": (lambda x: torch.stack([*torch.var_mean(x, 0), x.std(0, correction=0)]), plain(n, 2)),
        "norms": (lambda x: torch.stack([x.norm(p) for p in (0, 1, 2, 3)]), plain(n)),
        "softmax": (lambda x: x.softmax(1), tent(2, n)),
        "log softmax": (lambda x: x.log_softmax(0).exp(), tent(n)),
        "running sum": (lambda x: x.cumsum(0), plain(n + 1, 2)),
        "instance norm": (F.instance_norm, plain(1, 2, side, side)),
        "group norm": (nn.GroupNorm(1, 2), plain(1, 2, 4 * side, side)),
        "global pool": (nn.AdaptiveAvgPool2d(1), plain(1, 2, side, side)),
        "adaptive pool": (nn.AdaptiveAvgPool2d((2, 3)), plain(1, 1, 2 * side, 3 * side + 1)),
        "gemm": (lambda a, b: a @ b, plain(2, 3, n + 1), plain(2, n + 1, 4)),
    }


def attentions(n):
    """Returns cases of attention in which all the keys but one have the same weight."""
    keys, values = tent(1, 1, 4, n).mT, plain(1, 1, n, 4)
    return {
        "attention": (F.scaled_dot_product_attention, plain(1, 1, 3, 4), keys, values),
        "attention of one query": (F.scaled_dot_product_attention, plain(1, 1, 1, 4), keys, values),
    }


def layers(n):
    """Returns the cases whose sums have a fixed length."""
    return {
        "wide pool": (nn.AvgPool1d(n // 2, n // 3, 5), plain(1, 2, n)),
        "layer norm": (nn.LayerNorm((100, n // 4), elementwise_affine=False), plain(1, 100, n // 4)),
        "norm of constant rows": (lambda x: F.layer_norm(x, [777], eps=1e-12) + 1, plain(3, 777)),
        "linear of a row": (constant(nn.Linear(n, 5)), plain(2, n)[1:]),
        "linear": (constant(nn.Linear(n, 5)), plain(15, n)),
        "linear of prime K": (constant(nn.Linear(10_007, 3)), plain(15, 10_007)),
    }


@torch.no_grad()
def errors(compiled, model, inputs):
    """Returns each case's largest error against float64, relative to its largest result."""
    results, exact = compiled(*inputs), model.double()(*(x.double() for x in inputs))
    model.float()
    return {name: float((results[name] - exact[name]).abs().max() / exact[name].abs().max()) for name in exact}


def check(n, recipe="fused", *, is_dynamic=False, **settings):
    """Checks every case. A dynamic build has a short example, and is called at that size, a tiny one and `n`."""

    def cases(n):
        return together(reductions(n) | attentions(n) | ({} if is_dynamic else layers(n)))

    model, example = cases(400 if is_dynamic else n)
    if is_dynamic:
        auto = torch.export.Dim.AUTO
        settings["dynamic_shapes"] = [{a: auto for a, size in enumerate(x.shape) if size > 15} for x in example]
    compiled = build(model, example, recipe, **settings)
    for inputs in [example, *(cases(size)[1] for size in (36, n) if is_dynamic)]:
        # A GEMM adds some hundreds of terms serially, as a BLAS does, and so it has a wider bound.
        measured = errors(compiled, model, inputs)
        bounds = {name: 1.5e-5 if name.startswith(("gemm", "linear", "attention")) else 4e-6 for name in measured}
        assert all(measured[name] < bounds[name] for name in measured), measured
