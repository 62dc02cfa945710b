"""Fine-tunes a pretrained BERT with its own masked-LM loss, in eager and with one line changed.

    python -m examples.fine_tuning

The first run downloads google-bert/bert-base-uncased (440 MB) from the Hugging Face hub.
"""

import copy
import statistics
import time

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from benchmarks.by_hand import peak_bytes

NAME, STEPS = "google-bert/bert-base-uncased", 6
TEXT = (
    "A compiler reads a program and writes another that does the same work in less time. It may "
    "drop whatever the program computes and never uses. A language model scores every word of its "
    "vocabulary at every place in a sentence, although training looks only at the hidden words. "
)


def batches(tokenizer):
    """Four rows of 128 tokens, of which 15% are hidden. The others have the label -100."""
    ids = torch.tensor(tokenizer(TEXT * 12, add_special_tokens=False)["input_ids"][:512]).view(
        4, 128
    )
    for _ in range(STEPS):
        hidden = torch.rand(ids.shape) < 0.15
        yield ids.masked_fill(hidden, tokenizer.mask_token_id), ids.where(hidden, -100)


def trainer(model, compile):
    """A function that takes one step, and returns its loss."""

    def loss(ids, labels):  # The logits are not returned, so nothing needs all of them.
        return model(input_ids=ids, labels=labels).loss

    if compile:
        loss = torch.compile(loss, backend="nzpass")  # the one line
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(ids, labels):
        value = loss(ids, labels)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return step


if __name__ == "__main__":
    torch.manual_seed(0)
    model = AutoModelForMaskedLM.from_pretrained(NAME).eval()  # dropout would draw other numbers
    steps = {"eager": trainer(copy.deepcopy(model), compile=False), "nzpass": trainer(model, True)}
    seconds = {name: [] for name in steps}
    for batch in batches(AutoTokenizer.from_pretrained(NAME)):
        losses = []
        for name, step in steps.items():
            start = time.perf_counter()
            losses.append(step(*batch))
            seconds[name].append(time.perf_counter() - start)
        print("loss {:.4f} in eager, {:.4f} compiled".format(*losses))
        torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-3)
    eager, ours = (statistics.median(times[1:]) for times in seconds.values())
    print("The losses match.")
    print(f"A step is {eager / ours:.2f}x as fast: {ours:.2f} s against {eager:.2f} s.")
    eager, ours = (peak_bytes(lambda step=step: step(*batch))[0] / 2**20 for step in steps.values())
    print(f"It allocates at most {ours:.0f} MiB against {eager:.0f} MiB.")
    print(f"The first step, with its compile, took {seconds['nzpass'][0]:.0f} s.")
