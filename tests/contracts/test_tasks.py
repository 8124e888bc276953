"""What every task in the registry has to do, given a model of its kind in `EXAMPLES`."""

import numpy as np
import pytest

from quantcli import registry
from quantcli.evaluate.tasks import recognise
from tests.nets import Net, run


def denoiser():
    net = Net("denoiser")
    net.output(net.conv(net.image(), 4, 4))
    return net


EXAMPLES = {"none": denoiser}


@pytest.mark.parametrize("name", registry.TASKS)
def test_its_loss_is_zero_for_the_original_and_grows_with_the_noise(name):
    net, rng = EXAMPLES[name](), np.random.default_rng(0)
    task, (want,) = recognise(net.ir()), run(net.proto(), net.batches(1))
    assert type(task) is registry.load(registry.TASKS[name])
    noise = {key: rng.normal(0, x.std(), x.shape).astype(x.dtype) for key, x in want.items()}
    losses = [
        task.loss(want, {key: x + level * noise[key] for key, x in want.items()}).sum(0)
        for level in (0, 0.01, 0.1)
    ]
    assert losses[0][1] == 0 < losses[1][1] < losses[2][1]
    assert all(signal > 0 for signal, _ in losses)
