"""The pieces in `terms.py`, for use inside kernels. Each returns its derivatives beside its value."""

# mypy: allow-untyped-defs

import math

import triton
import triton.language as tl

from gridsight.loss import terms

EPSILON, FOCAL_ALPHA = tl.constexpr(terms.EPSILON), tl.constexpr(terms.FOCAL_ALPHA)
PI, TAN_EIGHTH_PI = tl.constexpr(math.pi), tl.constexpr(math.tan(math.pi / 8))


@triton.jit
def cross_entropy(logit, target, positive_weight, focal_gamma):
    odds = tl.exp(-tl.abs(logit))  # of the less likely answer
    yes, no = tl.where(logit > 0, 1.0, odds) / (1 + odds), tl.where(logit > 0, odds, 1.0) / (1 + odds)
    # Most cells are confident background, where 1 + odds would round the whole loss away.
    least = tl.where(odds < 0.01, odds * (1 - odds * (0.5 - odds / 3)), tl.log(1 + odds))
    # Written so that a NaN comes through.
    cost_if_no, cost_if_yes = least + tl.where(logit < 0, 0.0, logit), least - tl.where(logit > 0, 0.0, logit)
    loss = (1 - target) * cost_if_no + positive_weight * target * cost_if_yes
    slope = (1 - target) * yes - positive_weight * target * no
    if focal_gamma > 0:
        error = target * no + (1 - target) * yes
        floored = tl.maximum(error, 1e-12)
        alpha = target * FOCAL_ALPHA + (1 - target) * (1 - FOCAL_ALPHA)
        factor = alpha * tl.exp(focal_gamma * tl.log(floored))
        error_slope = tl.where(error < 1e-12, 0.0, (1 - 2 * target) * yes * no)
        slope = factor * (slope + loss * focal_gamma * error_slope / floored)
        loss *= factor
    return loss, slope


@triton.jit
def _angle(width, height):
    """`atan2` for a width of 0 or more and a height above 0. Triton's interpreter has none of its own."""
    tangent = tl.minimum(width, height) / tl.maximum(width, height)
    turned = tangent > TAN_EIGHTH_PI
    tangent = tl.where(turned, (tangent - 1) / (tangent + 1), tangent)
    series = tl.zeros(width.shape, tl.float32)
    for term in tl.static_range(8):  # Taylor's, which leaves under 2e-8 in this range
        series = 1 / (15 - 2 * term) - tangent * tangent * series
    angle = tangent * series + tl.where(turned, PI / 4, 0.0)
    return tl.where(width > height, PI / 2 - angle, angle)


@triton.jit
def _below(first, second):
    """The slope of `minimum(first, second)` in `first`. A tie is shared, as in PyTorch."""
    return tl.where(first < second, 1.0, tl.where(first == second, 0.5, 0.0))


@triton.jit
def _extents(centre, size, label_centre, label_size):
    """On one axis: the unclamped overlap, the hull, and whether each predicted edge is the inner one."""
    low, high = centre - size / 2, centre + size / 2
    label_low, label_high = label_centre - label_size / 2, label_centre + label_size / 2
    overlap = tl.minimum(high, label_high) - tl.maximum(low, label_low)
    hull = tl.maximum(high, label_high) - tl.minimum(low, label_low)
    return overlap, hull, _below(label_low, low), _below(high, label_high)


@triton.jit
def _through_extents(by_overlap, by_hull, low_inner, high_inner):
    """Slopes in an axis's overlap and hull, as slopes in its centre and size."""
    by_high = by_overlap * high_inner + by_hull * (1 - high_inner)
    by_low = -by_overlap * low_inner - by_hull * (1 - low_inner)
    return by_high + by_low, (by_high - by_low) / 2


@triton.jit
def complete_iou(x, y, width, height, label_x, label_y, label_width, label_height):
    """CIoU, then its slopes in the predicted x, y, width and height."""
    across, hull_width, left, right = _extents(x, width, label_x, label_width)
    down, hull_height, top, bottom = _extents(y, height, label_y, label_height)
    overlap_width, overlap_height = tl.maximum(across, 0.0), tl.maximum(down, 0.0)
    overlap = overlap_width * overlap_height
    union = width * height + label_width * label_height - overlap + EPSILON
    iou = overlap / union
    diagonal = hull_width * hull_width + hull_height * hull_height + EPSILON
    distance = ((x - label_x) * (x - label_x) + (y - label_y) * (y - label_y)) / diagonal
    tall = height + EPSILON
    angle = _angle(label_width, label_height + EPSILON) - _angle(width, tall)
    aspect = 4 / (PI * PI) * angle * angle
    aspect_weight = aspect / tl.maximum(aspect - iou + (1 + EPSILON), EPSILON)

    by_overlap, by_area, by_hull = (1 + iou) / union, -iou / union, 2 * distance / diagonal
    by_x, by_width = _through_extents(
        tl.where(across < 0, 0.0, by_overlap * overlap_height), by_hull * hull_width, left, right
    )
    by_y, by_height = _through_extents(
        tl.where(down < 0, 0.0, by_overlap * overlap_width), by_hull * hull_height, top, bottom
    )
    turning = aspect_weight * 8 / (PI * PI) * angle / (width * width + tall * tall)
    return (
        iou - distance - aspect_weight * aspect,
        by_x - 2 * (x - label_x) / diagonal,
        by_y - 2 * (y - label_y) / diagonal,
        by_width + by_area * height + turning * tall,
        by_height + by_area * width - turning * width,
    )
