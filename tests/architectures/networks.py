"""The architectures that neither torch nor transformers has, written small."""

import torch
from torch import nn
from torch.nn import functional


def _convolution(inputs, outputs, size=1, stride=1, groups=1, activation=nn.Identity):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


class _InvertedResidual(nn.Module):
    def __init__(self, inputs, wide, outputs, size, stride, activation):
        super().__init__()
        self.expand = _convolution(inputs, wide, activation=activation)
        self.depthwise = _convolution(wide, wide, size, stride, wide, activation)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, 8, 1), nn.ReLU(), nn.Conv2d(8, wide, 1), nn.Hardsigmoid()
        )
        self.project = _convolution(wide, outputs)
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x):
        y = self.depthwise(self.expand(x))
        y = self.project(y * self.gate(y))
        return x + y if self.is_residual else y


def mobilenet_v3():
    return nn.Sequential(
        _convolution(3, 16, 3, 2, activation=nn.Hardswish),
        _InvertedResidual(16, 24, 24, 3, 2, nn.ReLU),
        _InvertedResidual(24, 40, 24, 5, 1, nn.Hardswish),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(24, 32),
        nn.Hardswish(inplace=True),
        nn.Dropout(0.2, inplace=True),
        nn.Linear(32, 10),
    )


class _Fire(nn.Module):
    def __init__(self, inputs, narrow, half):
        super().__init__()
        self.squeeze = nn.Conv2d(inputs, narrow, 1)
        self.branches = nn.ModuleList(nn.Conv2d(narrow, half, size, padding=size // 2) for size in (1, 3))

    def forward(self, x):
        x = self.squeeze(x).relu_()
        return torch.cat([branch(x).relu_() for branch in self.branches], 1)


def squeezenet():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        _Fire(16, 8, 12),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        _Fire(24, 8, 16),
        nn.Dropout(),
        nn.Conv2d(32, 10, 1),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


class UNet(nn.Module):
    """Goes up once by a transposed convolution and once by interpolation, since both are common."""

    def __init__(self):
        super().__init__()
        self.first = _convolution(3, 8, 3, activation=nn.ReLU)
        self.second = _convolution(8, 16, 3, activation=nn.ReLU)
        self.bottom = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
        self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.third = _convolution(24, 8, 3, activation=nn.ReLU)
        self.last = nn.Conv2d(16, 2, 1)

    def forward(self, image):
        fine = self.first(image)
        coarse = self.second(functional.max_pool2d(fine, 2))
        x = self.bottom(functional.max_pool2d(coarse, 2))
        x = self.third(torch.cat([coarse, self.up(x)], 1))
        return self.last(torch.cat([fine, functional.interpolate(x, scale_factor=2, mode="bilinear")], 1))
