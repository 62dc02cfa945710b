"""A pretrained BERT that computes no padding: the tokens of all sentences attend as one sequence.

    python -m examples.padding_free_bert

The first run downloads sentence-transformers/all-MiniLM-L6-v2 (90 MB) from the Hugging Face hub.
"""

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

from examples.checking import check_and_time

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Short.",
    "A cat sat on the mat.",
    "Padding wastes work.",
    "One long sentence sets the length of the whole batch, " * 8 + "and the rest is padding.",
] + ["Most sentences are brief."] * 12


def padding_free(bert, ids, attention_mask):
    real = attention_mask.bool()
    embedded = bert.embeddings(input_ids=ids)
    x, (sentence, _) = embedded[real], real.nonzero(as_tuple=True)
    together = sentence[:, None] == sentence
    for layer in bert.encoder.layer:
        heads = layer.attention.self
        q, k, v = (
            project(x)
            .view(1, -1, heads.num_attention_heads, heads.attention_head_size)
            .transpose(1, 2)
            for project in (heads.query, heads.key, heads.value)
        )
        attended = (
            F.scaled_dot_product_attention(q, k, v, together).transpose(1, 2).reshape(x.shape)
        )
        x = layer.attention.output(attended, x)
        x = layer.output(layer.intermediate(x), x)
    return torch.zeros_like(embedded).index_put((real,), x)


if __name__ == "__main__":
    bert = AutoModel.from_pretrained(NAME, use_kernels=False).eval().requires_grad_(False)
    batch = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
    inputs = bert, batch["input_ids"], batch["attention_mask"]

    def padded(bert, ids, attention_mask):
        return bert(ids, attention_mask).last_hidden_state * attention_mask[..., None]

    fast = torch.compile(padding_free, backend="nzpass", fullgraph=True)
    print(f"{inputs[2].float().mean():.0%} of the tokens are real. Against the same code in eager:")
    check_and_time(padding_free, *inputs, fast=fast)
    print("Against transformers' padded forward, in eager:")
    check_and_time(padded, *inputs, fast=fast)
