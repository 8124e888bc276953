"""Train seqconv/ on Fashion-MNIST, reading each image as a sequence of columns.

apt-get install dataset-fashion-mnist && pip install torch onnx pillow
python sample_models/train_seqconv.py
"""

import torch
from torch import nn
from train_fashion import HERE, export, read, train


class SequenceConv(nn.Module):
    """Each step sees `length` steps side by side, the first of them `start` steps away."""

    def __init__(self, inputs: int, outputs: int, length: int, start: int) -> None:
        super().__init__()
        self.length, self.start = length, start
        self.filter = nn.Linear(length * inputs, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.pad(x, (0, 0, -self.start, self.start + self.length - 1))
        context = [x[:, j : j + 1 - self.length or None] for j in range(self.length)]
        return self.filter(torch.cat(context, dim=2)).relu()


class ColumnReader(nn.Module):
    """im2sequence, two sequence convolutions, a maximum over time and a classifier."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = SequenceConv(28, 48, 3, -1), SequenceConv(48, 64, 4, -2)
        self.head = nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        columns = x.permute(0, 3, 1, 2).flatten(2)
        return self.head(self.second(self.first(columns)).amax(1))


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, (images, labels) = ColumnReader(), read("t10k")
    train(model, *read("train"), epochs=3)
    (HERE / "seqconv").mkdir(exist_ok=True)
    export(model, HERE / "seqconv" / "model.onnx")
    with torch.no_grad():
        guesses = model(torch.from_numpy(images[:2000])).argmax(1).numpy()
    print(f"seqconv: {(guesses == labels[:2000]).mean():.2%} of lenet/eval.npz is right")


if __name__ == "__main__":
    main()
