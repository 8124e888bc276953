"""Fitting each layer to the float model's output, from the input that it really gets.

Layers are taken in order, so each absorbs what it can of the error before it, as in GPTAQ (Li et
al. 2025). With X the float rows and X' the quantized model's, both centred, the weight moves by

    D = a H^-1 X'^T E,    E = (X - X') W,

and the bias then makes the mean right. Each error counts as much as the next activation function
passes it on, so nothing is spent on outputs that a Relu cuts off. Much of E is noise that new data
will not repeat. So D is worked out on one half of the rows and tried on the other, and `a` is the
share of its gain that holds.
"""

import numpy as np

from quantcli.graph.activations import slope_after
from quantcli.numerics.arrays import Array
from quantcli.numerics.products import product
from quantcli.quantize.methods.method import Problem, Refitting
from quantcli.quantize.plan.plan import LayerPlan, Plan

# `a` is one number, which so many outputs are enough to estimate.
_COLUMNS = 64
# A smaller `a` gains less than a tenth of a dB, and D is most of the method's time.
_LEAST_SHARE = 0.1
# An output that is active on fewer rows than this is corrected less.
_PRIOR_ROWS = 16
# A layer with so many outputs for each input opens a block, as a packed query, key and value do.
_WIDENING = 1.5
# With more weights than this at 4 bits, refitting every layer takes minutes longer, for about 4%
# less KL. `make bench-language` shows both.
MANY_WEIGHTS = 64_000_000


class Sequential(Refitting):
    def takes(self, plan: Plan, planned: LayerPlan) -> bool:
        """In a large 4-bit model, the last layer of an attention or an MLP absorbs the error of
        the others. Those hold two thirds of the weights, and share their input or widen it."""
        is_large = sum(x.layer.weights for x in plan.layers) > MANY_WEIGHTS
        if not (is_large and planned.is_among_4_bit_weights):
            return True
        layer = planned.layer
        alone = sum(x.layer.input is layer.input for x in plan.layers) == 1
        return alone and layer.shape[layer.output_axis] < _WIDENING * layer.depth

    def refit(self, problem: Problem) -> Array:
        seen, matrix = problem.inputs.seen, problem.matrix.copy()
        assert seen is not None
        some = slice(None, None, -(-matrix.shape[2] // _COLUMNS))
        error, _, pull = sampled = _errors(problem, some)
        half, whole = seen.shape[1] // 2, sampled if some.step == 1 else None
        threads = problem.inputs.threads
        for hessian in problem.hessians():
            rows = seen.take(hessian.order, 2)
            if problem.planned.takes_bias:
                rows -= rows.mean(1, keepdims=True)
            first = hessian.solve(rows[:, :half].mT @ pull[:, :half])
            moved = rows @ (first + hessian.solve(rows[:, half:].mT @ pull[:, half:]))
            gain = np.vdot(moved, error) + 1e-30
            held = 4 * np.vdot(rows[:, half:] @ first, error[:, half:]) / gain
            if held >= _LEAST_SHARE:
                whole = _errors(problem, slice(None)) if whole is None else whole
                change = hessian.solve(product(rows.mT, whole[2], threads))
                if whole[1].shape[2] > 1:
                    change *= _steps(product(rows, change, threads), *whole[:2])
                matrix[:, hessian.order] += np.float32(min(held, 1)) * change
        return matrix

    def correct(self, problem: Problem, rounded: Array, earlier: Array) -> Array:
        exact, seen, threads = problem.inputs.exact, problem.inputs.seen, problem.inputs.threads
        assert seen is not None
        slope, count = slope_after(problem.planned.layer.output), seen.shape[1]
        if slope is None:
            exact_mean, seen_mean = exact.mean(1, keepdims=True), seen.mean(1, keepdims=True)
            left = exact_mean @ problem.matrix - seen_mean @ rounded - earlier
            return np.asarray(earlier + left * (count / (count + _PRIOR_ROWS)))
        output = problem.output
        error = output - product(seen, rounded, threads) - earlier
        weights = np.square(slope(_restored(problem, output - error / 2, slice(None))))
        left = np.einsum("grn,grn->gn", weights, error)[:, None]
        return np.asarray(earlier + left / (weights.sum(1, keepdims=True) + _PRIOR_ROWS))


def _steps(moved: Array, error: Array, weights: Array) -> Array:
    """The best share of each output's change. H weighs all rows alike, so an output that is active
    on a few unusual rows would overshoot."""
    gain = np.einsum("grn,grn->gn", moved, error)
    size = np.einsum("grn,grn,grn->gn", moved, moved, weights)
    return np.asarray((gain / (size + 1e-30)).clip(0, 1)[:, None])


def _errors(problem: Problem, columns: slice) -> tuple[Array, Array, Array]:
    """For these outputs: the weighted E, its weights, and E over each output's total weight."""
    inputs, matrix = problem.inputs, np.ascontiguousarray(problem.matrix[..., columns])
    error, count = (
        product(inputs.exact - inputs.seen, matrix, inputs.threads),
        inputs.exact.shape[1],
    )
    weights = np.ones((1, count, 1), np.float32)
    if slope := slope_after(problem.planned.layer.output):
        output = problem.output[..., columns] - error / 2
        weights = np.square(slope(_restored(problem, output, columns)))
    share = weights.mean(1, keepdims=True) + _PRIOR_ROWS / count
    if problem.planned.takes_bias:
        error -= (weights * error).mean(1, keepdims=True) / share
    error *= weights
    return error, weights, error / (share * count)


def _restored(problem: Problem, products: Array, columns: slice) -> Array:
    """The layer's output in the units that its readers see. It overwrites `products`."""

    def spread(per_output: Array | None) -> Array | int:
        return 0 if per_output is None else per_output.reshape(len(products), 1, -1)[..., columns]

    products += spread(problem.bias)
    if transform := problem.output_transform:
        products *= spread(transform.scale)
        products += spread(transform.shift)
    return products
