"""Train glosses/ to tell a noun's category from its WordNet definition, and write its data.

apt-get install wordnet-base && pip install torch onnx
python sample_models/train_glosses.py [DATA.NOUN]
"""

import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

HERE = Path(__file__).parent / "glosses"
DATASET = Path("/usr/share/wordnet/data.noun")
# By the number of WordNet's lexicographer file.
CLASSES = {
    4: "act",
    5: "animal",
    6: "artifact",
    10: "communication",
    13: "food",
    15: "location",
    18: "person",
    20: "plant",
}
WORDS, LENGTH, POOL, WINDOW = 3000, 16, 65521, 8
PADDING, UNKNOWN = 0, 1


class Classifier(nn.Module):
    """One table of each kind: a bag of words, a hashed n-gram pool and a plain lookup."""

    def __init__(self) -> None:
        super().__init__()
        self.bag = nn.Embedding(WORDS, 32, padding_idx=PADDING)
        self.opening = nn.Embedding(WORDS, 8, padding_idx=PADDING)
        self.ngrams = nn.Parameter(0.02 * torch.randn(POOL + WINDOW))
        self.hidden, self.classes = nn.Linear(32 + 3 * 8 + 2 * WINDOW, 48), nn.Linear(48, 8)
        self.dropout = nn.Dropout(0.4)
        with torch.no_grad():
            self.bag.weight *= 0.05
            self.opening.weight *= 0.05

    def windows(self, hashes: torch.Tensor, last_word: torch.Tensor) -> torch.Tensor:
        positions = (hashes % POOL)[..., None] + torch.arange(WINDOW)
        return (self.ngrams[positions] * (last_word != PADDING)[..., None]).mean(1)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        pairs = words[:, :-1] * 40503 + words[:, 1:] * 7919
        triples = pairs[:, :-1] * 31 + words[:, 2:] * 104729
        features = [
            self.bag(words).sum(1),
            self.opening(words[:, :3]).flatten(1),
            self.windows(pairs, words[:, 1:]),
            self.windows(triples, words[:, 2:]),
        ]
        return self.classes(self.hidden(self.dropout(torch.cat(features, 1))).relu())


def read_definitions(path: Path) -> list[tuple[list[str], int]]:
    """Each definition's words and class, shuffled. Quoted examples are left out."""
    found = []
    for line in path.read_text().splitlines():
        if not line.startswith(" ") and (file := int(line.split()[1])) in CLASSES:
            definition = line.partition("|")[2].partition('"')[0]
            found.append((re.findall("[a-z]+", definition.lower()), list(CLASSES).index(file)))
    return [found[i] for i in np.random.default_rng(0).permutation(len(found))]


def train(model: Classifier, words: torch.Tensor, labels: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, weight_decay=0.02)
    for _ in range(5):
        for batch in torch.randperm(len(words)).split(256):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(words[batch]), labels[batch]).backward()
            optimizer.step()
    model.eval()


def export(model: Classifier, example: torch.Tensor) -> None:
    path = HERE / "model.onnx"
    torch.onnx.export(
        model,
        (example,),
        path,
        input_names=["words"],
        output_names=["logits"],
        dynamic_axes={"words": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    proto = onnx.load(path)
    proto.metadata_props.add(key="classes", value=",".join(CLASSES.values()))
    onnx.save(proto, path)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    examples = read_definitions(Path(sys.argv[1]) if sys.argv[1:] else DATASET)
    tested = 2000
    counts = Counter(word for text, _ in examples[tested:] for word in text)
    vocabulary = ["<padding>", "<unknown>", *(word for word, _ in counts.most_common(WORDS - 2))]
    ids = {word: index for index, word in enumerate(vocabulary)}
    words = np.full((len(examples), LENGTH), PADDING, np.int64)
    for row, (text, _) in zip(words, examples, strict=True):
        row[: len(text)] = [ids.get(word, UNKNOWN) for word in text[:LENGTH]]
    labels = np.array([label for _, label in examples])

    model = Classifier()
    train(model, torch.from_numpy(words[tested:]), torch.from_numpy(labels[tested:]))
    guesses = model(torch.from_numpy(words[:tested])).argmax(1).numpy()
    print(f"{len(words) - tested} trained on; accuracy {np.mean(guesses == labels[:tested]):.2%}")
    HERE.mkdir(exist_ok=True)
    export(model, torch.from_numpy(words[:2]))
    (HERE / "vocabulary.txt").write_text("\n".join(vocabulary) + "\n")
    for name, part in (("eval", slice(tested)), ("calib", slice(tested, tested + 512))):
        np.savez_compressed(HERE / f"{name}.npz", words=words[part], label=labels[part])


if __name__ == "__main__":
    main()
