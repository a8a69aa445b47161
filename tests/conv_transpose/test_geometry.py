"""Every small case of the arithmetic, against a one-dimensional scatter."""

import itertools

import numpy as np
import pytest

from lab.cases.layer_space import scatter
from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Axis, Window

AXES = [Axis(*values) for values in itertools.product(range(1, 5), range(1, 5), range(1, 4))]
WINDOWS = [Window(*values) for values in itertools.product(range(-3, 5), repeat=2)]


def test_symmetric_form_adds_up_and_needs_no_crop_when_output_padding_can_absorb_it():
    for window, stride in itertools.product(WINDOWS, range(1, 5)):
        form = geometry.symmetric(window, stride)
        assert form.pad >= 0 and 0 <= form.output_padding < stride
        assert Window(form.pad, form.pad - form.output_padding) + form.rest == window
        assert (form.rest == Window()) == (window.begin >= 0 and 0 <= window.begin - window.end < stride)
        assert (min(form.rest.begin, form.rest.end) >= 0) == geometry.is_pads(window, stride)


def test_balancing_taps_are_the_fewest_that_a_search_finds():
    for axis, window in itertools.product(AXES[:12], WINDOWS):
        step = axis.dilation
        found = [
            (before, after)
            for before, after in itertools.product(range(14), repeat=2)
            if window.begin + before * step >= 0
            and 0 <= window.begin - window.end + (before - after) * step < axis.stride
        ]
        assert geometry.taps_to_balance(window, axis.stride, step) == min(found, key=sum, default=None)


@pytest.mark.parametrize("axis", AXES, ids=str)
def test_polyphase_plan_computes_the_window(axis):
    random = np.random.default_rng(0)
    x, w = random.random(9), random.random(axis.kernel)
    for window in WINDOWS:
        plan, out = geometry.polyphase(axis, window), window.output_size(axis, len(x))
        kernels = np.zeros((axis.stride, plan.kernel))
        kernels[tuple(zip(*plan.slots, strict=True))] = w
        padded = np.pad(x, (plan.pads.begin, plan.pads.end))
        result = np.stack([np.correlate(padded, kernel) for kernel in kernels], 1).ravel()
        expected = scatter(
            x[None, None], w[None, None], None, (axis.stride,), (axis.dilation,), (window.begin,), (out,), 1
        )
        assert len(result) - plan.rest.end == out
        np.testing.assert_allclose(result[:out], expected.ravel())
