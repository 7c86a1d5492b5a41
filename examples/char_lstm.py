"""Train an LSTM to predict the next character of a text, then let it write some of its own.

Run it with `python examples/char_lstm.py [FILE]`. Without a file, it reads the language reference
that comes with Python. It takes under a minute, and downloads nothing.
"""

import argparse
from pydoc_data.topics import topics

import numpy as np

import opreg
from opreg import brew, optimizer, rnn_cell
from opreg.initializers import Initializer
from opreg.model_helper import ModelHelper

BATCH, LENGTH, EMBEDDING = 32, 50, 32


def add_network(model: ModelHelper, letters: int, size: int) -> None:
    """Add the layers from "ids", [steps, batch], to "scores". The states carry over each run."""
    table = model.create_param("table", [letters, EMBEDDING], Initializer("GaussianFill"))
    x = model.Gather([table, "ids"], "x")
    y, h, _, c = rnn_cell.LSTM(model, x, None, ["h", "c"], EMBEDDING, size, "lstm", forget_bias=1)
    brew.fc(model, y, "scores", size, letters, axis=2)
    model.Copy(h, "h")
    model.Copy(c, "c")


def main(text: bytes, steps: int, size: int) -> tuple[float, str]:
    """Train, and return the last loss in bits per character, and a sample."""
    if len(text) <= BATCH * LENGTH:
        raise SystemExit(f"the text must have more than {BATCH * LENGTH} bytes, got {len(text)}")
    alphabet, ids = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)

    train = ModelHelper("train")
    add_network(train, len(alphabet), size)
    _, loss = train.SoftmaxWithLoss(["scores", "labels"], ["probabilities", "loss"], axis=2)
    train.AddGradientOperators([loss])
    optimizer.build_adam(train, base_learning_rate=0.01, max_gradient_norm=1.0)

    # Each sequence of the batch reads on through the text from a place of its own.
    ws, zeros = opreg.Workspace(seed=0), np.zeros((1, BATCH, size), np.float32)
    places = np.arange(LENGTH + 1)[:, None] + np.arange(BATCH) * (len(ids) // BATCH)
    ws.run(train.param_init_net)
    ws.update(h=zeros, c=zeros, ids=ids[places[:-1] % len(ids)], labels=np.zeros(0, int))
    net, bits = ws.create_net(train.net), float("nan")
    for step in range(steps):
        window = ids[(places + step * LENGTH) % len(ids)]
        ws["ids"], ws["labels"] = window[:-1], window[1:].ravel()
        net.run()
        bits = float(ws["loss"] / np.log(2))
        if step % 100 == 99:
            print(f"step {step + 1}: {bits:.2f} bits per character")

    # The same names make the two models use the same parameters.
    write = ModelHelper("write", init_params=False)
    add_network(write, len(alphabet), size)
    ws.update(h=zeros[:, :1], c=zeros[:, :1])
    net, rng, sample = ws.create_net(write.net), np.random.default_rng(0), [ids[0]]
    for _ in range(400):
        ws["ids"] = np.array([sample[-1:]])
        net.run()
        # The best of scores with Gumbel noise is a draw from their softmax.
        sample.append(np.argmax(ws["scores"] / 0.7 + rng.gumbel(size=len(alphabet))))
    return bits, alphabet[sample].tobytes().decode(errors="replace")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", nargs="?", type=argparse.FileType("rb"), help="the text to learn from"
    )
    parser.add_argument("--steps", type=int, default=1000, help="batches to train on")
    parser.add_argument("--size", type=int, default=256, help="the size of the LSTM's states")
    options = parser.parse_args()
    text = options.file.read() if options.file else "\n".join(topics.values()).encode()
    print(main(text, options.steps, options.size)[1])
