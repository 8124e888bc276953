"""Train lenet/ and resnet_mini/ on Fashion-MNIST, and write their data.

apt-get install dataset-fashion-mnist && pip install torch onnx pillow
python sample_models/train_fashion.py
"""

import gzip
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image
from torch import nn

HERE = Path(__file__).parent
DATASET = Path("/usr/share/datasets/fashion-mnist")
BATCH = 128


class LeNet(nn.Module):
    """The shape that Paddle's quantization tests use."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 3, padding=1), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = torch.max_pool2d(self.conv1(x).relu(), 2)
        x = torch.max_pool2d(self.conv2(x).relu(), 2)
        return self.fc3(self.fc2(self.fc1(x.flatten(1))))


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.conv(x))


class ResNetMini(nn.Module):
    """A stem, a residual block, two branches that are concatenated, and a pooled head."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = ConvNorm(1, 16, stride=2)
        self.block1, self.block2 = ConvNorm(16, 16), ConvNorm(16, 16)
        self.wide, self.narrow = ConvNorm(16, 32, stride=2), ConvNorm(16, 16, 1, stride=2)
        self.mix = ConvNorm(48, 64, stride=2)
        self.head = nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x).relu()
        x = (x + self.block2(self.block1(x).relu())).relu()
        x = torch.cat([self.wide(x).relu(), self.narrow(x).relu()], dim=1)
        x = nn.functional.adaptive_avg_pool2d(self.mix(x).relu(), 1)
        return self.head(x.flatten(1))


def read(part: str) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = (
        np.frombuffer(gzip.decompress((DATASET / name).read_bytes()), np.uint8, offset=offset)
        for name, offset in (
            (f"{part}-images-idx3-ubyte.gz", 16),
            (f"{part}-labels-idx1-ubyte.gz", 8),
        )
    )
    return pixels.reshape(-1, 1, 28, 28) / np.float32(255), labels.astype(np.int64)


def train(model: nn.Module, images: np.ndarray, labels: np.ndarray, epochs: int) -> None:
    x, y = torch.from_numpy(images), torch.from_numpy(labels)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(BATCH)]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=len(batches))
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
    model.eval()


def export(model: nn.Module, path: Path) -> None:
    torch.onnx.export(
        model,
        (torch.zeros(2, 1, 28, 28),),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        do_constant_folding=False,  # keeps BatchNorm as nodes of its own
        dynamo=False,
    )
    onnx.checker.check_model(path, full_check=True)


def write_pictures(folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    for label in range(10):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        for row in np.flatnonzero(labels == label)[:3]:
            pixels = np.rint(images[row, 0] * 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / str(label) / f"{row}.png", optimize=True)


def main() -> None:
    torch.set_num_threads(1)
    (images, labels), (test_images, test_labels) = read("train"), read("t10k")
    for name, net, epochs, calibration, evaluation in (
        ("lenet", LeNet, 3, 256, 2000),
        ("resnet_mini", ResNetMini, 2, 128, 1000),
    ):
        torch.manual_seed(0)
        model, folder = net(), HERE / name
        train(model, images, labels, epochs)
        folder.mkdir(exist_ok=True)
        export(model, folder / "model.onnx")
        for file, x, y in (
            ("calib.npz", images[:calibration], labels[:calibration]),
            ("eval.npz", test_images[:evaluation], test_labels[:evaluation]),
        ):
            np.savez_compressed(folder / file, image=x, label=y)
        with torch.no_grad():
            guesses = model(torch.from_numpy(test_images[:evaluation])).argmax(1).numpy()
        print(f"{name}: {np.mean(guesses == test_labels[:evaluation]):.2%} of eval.npz is right")
    write_pictures(HERE / "lenet" / "images", images, labels)


if __name__ == "__main__":
    main()
