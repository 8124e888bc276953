"""Running a graph a few nodes at a time."""

import weakref

import numpy as np

from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Runtime
from quantcli.runtime.stepper import Stepper
from tests.nets import Net


def test_a_value_that_only_dead_nodes_read_is_let_go_and_can_be_computed_again():
    net = Net("steps")
    first = net.op("Tanh", net.input("x", ["batch", 4]))
    net.op("Neg", net.op("Abs", first))
    net.output(net.op("Exp", second := net.op("Sin", first)))
    model, (feeds,) = net.ir(), net.batches(1)
    values = {node.outputs[0].name: node.outputs[0] for node in model.graph}
    stepper = Stepper(model, {0: Batch(feeds, 8, "batch")}, Runtime(1), as_written=True)
    kept = weakref.ref(stepper.fetch(values[first]))
    assert kept() is not None
    assert stepper.fetch(values[second])[0].shape == (8, 4) and kept() is None
    np.testing.assert_allclose(stepper.fetch(values[first])[0], np.tanh(feeds["x"]), atol=1e-6)
