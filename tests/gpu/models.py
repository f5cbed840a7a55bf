"""Defines models that between them reach every branch of the GPU kernels. Each is made only of those kernels.

A build costs seconds and a kernel in it little, so each model has many, side by side.
"""

import torch
from torch import nn
from torch.nn import functional as F

from tests.support import Lambda, with_statistics


def side_by_side(*parts):
    """Returns one model that runs all the parts, and its inputs. Each part is a module and its inputs' shapes."""
    counts = [len(shapes) for _, *shapes in parts]

    def forward(m, *inputs):
        rest = iter(inputs)
        return [part(*(next(rest) for _ in range(count))) for part, count in zip(m.parts, counts, strict=True)]

    inputs = tuple(torch.randn(shape) for _, *shapes in parts for shape in shapes)
    return Lambda(forward, parts=nn.ModuleList(part for part, *_ in parts)), inputs


def channels_last(*layers):
    return Lambda(lambda m, x: m.layers(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), layers=nn.Sequential(*layers))


def linear(M, K, N, activation=None):
    return nn.Sequential(nn.Linear(K, N), activation or nn.Identity()), (M, K)


def layer_norm(rows, columns):
    norm = nn.LayerNorm(columns)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm, (rows, columns)


def attention(batch, key_heads, group, queries, keys, features, outputs, *, causal=False, mask=None):
    """Returns a part whose mask is in the order that the kernels read."""

    def attend(_, q, k, v, *masks):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        added = masks[0].transpose(2, 3) if masks else None
        return F.scaled_dot_product_attention(q, k, v, added, is_causal=causal, enable_gqa=True).transpose(1, 2)

    shapes = [(queries, key_heads * group, features), (keys, key_heads, features), (keys, key_heads, outputs)]
    return Lambda(attend), *((batch, *shape) for shape in shapes), *([mask] if mask else [])


def gemms():
    scaled = Lambda(lambda m, x, skip, scale: (m.layer(x) + skip) * scale / 3, layer=nn.Linear(12, 20))
    mixed = Lambda(lambda _, x: (x.erf() - x.tanh()) * F.leaky_relu(x, 0.1).sigmoid())
    return side_by_side(
        linear(1, 1, 1),
        linear(1, 512, 33, nn.ReLU6()),
        linear(150, 19, 70, nn.GELU()),
        linear(70, 128, 64, nn.GELU("tanh")),
        linear(3, 8, 4, mixed),
        (scaled, (9, 12), (9, 20), (9, 1)),
        layer_norm(5, 37),
        layer_norm(3, 4400),
        (nn.RMSNorm(37), (5, 37)),
        (nn.GroupNorm(2, 6), (2, 6, 5, 7)),
    )


def windows():
    return side_by_side(
        (channels_last(nn.Conv2d(3, 20, 7, 2, 3), with_statistics(nn.BatchNorm2d(20)), nn.ReLU()), (2, 15, 12, 3)),
        (channels_last(nn.Conv2d(24, 18, (3, 2), (1, 2), (2, 1), (2, 1), groups=3)), (1, 7, 9, 24)),
        (channels_last(nn.Conv2d(32, 16, 3, 1, 1), nn.Conv2d(16, 8, 1)), (1, 5, 6, 32)),
        (channels_last(nn.Conv2d(70, 70, 3, 2, 1, groups=70), nn.Hardswish()), (2, 7, 6, 70)),
        (channels_last(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(8, 8, 2, 1, 4, groups=8)), (1, 3, 3, 8)),
        (channels_last(nn.MaxPool2d(3, 2, 1, ceil_mode=True)), (2, 8, 10, 5)),
        (channels_last(nn.MaxPool2d(2, 1, 0, 2)), (1, 6, 5, 16)),
    )


def attentions():
    model, inputs = side_by_side(
        attention(1, 2, 2, 70, 150, 7, 13, causal=True),
        attention(2, 1, 3, 1, 70, 16, 80),
        attention(1, 1, 1, 37, 9, 8, 8, causal=True),
        attention(2, 2, 1, 21, 70, 5, 3, mask=(2, 1, 70, 21)),
    )
    inputs[-1][inputs[-1] < -1] = inputs[-1][0, 0, :, 3] = -torch.inf
    return model, inputs


def between_kernels():
    """Returns a model of views, concatenations, pads and arithmetic, which on cuda are elementwise kernels."""

    def rotary(_, x, cos, sin):
        real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
        return x * cos + torch.stack([-imaginary, real], -1).flatten(-2) * sin

    def gated(_, x):
        gate, values = x.chunk(2, -1)
        return F.silu(gate) * values

    def shared(_, x):
        y = x.tanh() + 1
        return torch.cat([y.T * 2, y[1:, 2:].T.repeat(3, 1)[: y.shape[1]]], 1)

    return side_by_side(
        (Lambda(rotary), (2, 5, 3, 8), (5, 1, 8), (5, 1, 8)),
        (Lambda(gated), (37, 2 * 70)),
        (Lambda(shared), (6, 7)),
        (Lambda(lambda _, x: F.pad(x.permute(0, 2, 3, 1), (0, 1, 2, -1, -1, 3), value=-2.5)), (2, 3, 9, 11)),
        (Lambda(lambda _, x: F.pixel_shuffle(x, 2)[:, 1, ::3].reshape(6, 8, 1).clamp(-1, 0.5)), (2, 8, 4, 4)),
        (Lambda(lambda _, x, y: torch.cat([x, y, x], 1)[:, 4].expand(3, 2, 5) / y[0, 0, 0]), (2, 3, 5), (2, 2, 5)),
        (Lambda(lambda _, x: torch.cat([x[:, n : n + 2] * n for n in range(90)], 1)), (3, 91)),
    )


class Block(nn.Module):
    """Runs convolutions, and then a transformer layer over their pixels."""

    def __init__(self):
        super().__init__()
        self.stem = channels_last(
            nn.Conv2d(4, 32, 3, 1, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(32, 32, 3, 1, 1, groups=32)
        )
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.norm = nn.LayerNorm(32)
        self.eval()

    def forward(self, image):
        x = self.stem(image).flatten(1, 2)
        q, k, v = (layer(x).unflatten(2, (2, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.norm(self.out(attended) + x)


class Upsampler(nn.Module):
    """Halves and doubles each side of an image, so that its kernels' sizes are formulas that are known to be even."""

    def __init__(self):
        super().__init__()
        self.up = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(8, 8, 2, 2), nn.ReLU())
        self.map = nn.Sequential(nn.ConvTranspose2d(8, 1, 2, 2), nn.Sigmoid())
        self.windows = nn.ModuleList(
            [nn.Conv2d(8, 20, 3, 1, 1), nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.MaxPool2d(3, 1, 1)]
        )
        self.rows = nn.ModuleList([nn.Linear(8, 21), nn.LayerNorm(8), nn.RMSNorm(8)])
        self.eval()

    def forward(self, image):
        x = self.up(image)
        pixels = x.flatten(2).mT
        heads = pixels.unflatten(2, (2, 4)).transpose(1, 2)
        normal, scaled = (layer(pixels) for layer in self.rows[1:])
        return {
            "map": self.map(x),
            **{str(layer): layer(x) for layer in self.windows},
            "linear": self.rows[0](pixels),
            "rotary": normal * scaled + torch.cat([-normal[..., 4:], normal[..., :4]], -1) * scaled,
            "attention": F.scaled_dot_product_attention(heads, heads, heads),
            "causal": F.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
            "one query": F.scaled_dot_product_attention(heads[:, :, :1], heads, heads),
        }


def misaligned():
    """Returns a model with slices that IREE passes as pointers which are not multiples of 16."""

    def forward(m, x):
        y = m.second(m.first(x[1:33].view(4, 8)).flatten()[3:19].view(1, 16))
        return [y, torch.cat([x[:3], m.third(y).flatten()])]

    return Lambda(forward, first=nn.Linear(8, 8), second=nn.Linear(16, 4), third=nn.Linear(4, 8)), (torch.randn(40),)
