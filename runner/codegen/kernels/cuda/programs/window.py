"""Slides a window over a channels-last image."""

# mypy: ignore-errors

import triton
import triton.language as tl

from runner.codegen.kernels.cuda.programs.common import wait_for_inputs
from runner.codegen.kernels.cuda.programs.epilogue import finish


@triton.jit
def sliding_window(
    x, taps, operands, out, rows, image, row_strides,
    CHANNELS: tl.constexpr, WINDOW: tl.constexpr, EPILOGUE: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Computes a depthwise convolution, or a max pool if `taps` is empty."""
    across = (CHANNELS + WIDTH - 1) // WIDTH
    row = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    channel = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    is_result = (row < rows) & (channel < CHANNELS)
    NEUTRAL: tl.constexpr = 0.0 if len(taps) else float("-inf")
    total = tl.full((HEIGHT, WIDTH), NEUTRAL, tl.float32)
    top, left, corner = window_at(row, image, WINDOW)
    x += corner * CHANNELS + channel
    wait_for_inputs(PDL)
    for tap in tl.range(WINDOW[0] * WINDOW[1], loop_unroll_factor=min(9, WINDOW[0] * WINDOW[1])):
        pixel, is_inside = under_tap(top, left, tap, image, WINDOW)
        values = tl.load(x + pixel * CHANNELS, is_result & is_inside, NEUTRAL).to(tl.float32)
        if len(taps):
            total += values * tl.load(taps[0] + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
        else:
            total = tl.maximum(total, values, tl.PropagateNan.ALL)
    finish(total, (row, row < rows, channel, channel < CHANNELS), operands, out, row_strides, CHANNELS, EPILOGUE)


@triton.jit
def window_at(row, image, WINDOW: tl.constexpr):
    """Returns the top and left of a result pixel's window, and the index of the pixel there, which may be padding.

    `image` is the input's height and width, then the result's. WINDOW is pairs of size, stride, padding and dilation.
    """
    top, left = row // image[3] % image[2] * WINDOW[2] - WINDOW[4], row % image[3] * WINDOW[3] - WINDOW[5]
    return top, left, ((row // (image[2] * image[3])).to(tl.int64) * image[0] + top) * image[1] + left


@triton.jit
def under_tap(top, left, tap, image, WINDOW: tl.constexpr):
    """Returns how many pixels past the window's corner a tap lies, and whether that is inside the image."""
    down, across = tap // WINDOW[1] * WINDOW[6], tap % WINDOW[1] * WINDOW[7]
    is_inside = (top >= -down) & (top < image[0] - down) & (left >= -across) & (left < image[1] - across)
    return down * image[1] + across, is_inside
