"""Programs that compute every row and use only some, against eager, stock and a form by hand.

    python -m benchmarks.upstream [names...]

`fn.by_hand` runs in eager on the selected rows alone. See `benchmarks.by_hand` for the method.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import by_hand

CASES = {}


def case(f):
    CASES[f.__name__] = f
    return f


def mlp(*widths):
    layers = [
        layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.SiLU())
    ]
    return nn.Sequential(*layers[:-1])


@case
def masked_lm():
    """BERT's own loss: the head runs on every token, and `ignore_index` drops 85% of them."""
    from transformers import BertConfig, BertForMaskedLM

    torch.manual_seed(0)
    config = BertConfig(
        hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512
    )
    model = BertForMaskedLM(config).eval()

    def fn(ids, labels):
        return model(input_ids=ids, labels=labels).loss

    def by_hand(ids, labels):
        known = labels != -100
        return F.cross_entropy(model.cls(model.bert(ids)[0][known]), labels[known])

    def make():
        ids = torch.randint(config.vocab_size, (4, 128))
        return ids, torch.where(torch.rand(ids.shape) < 0.15, ids, -100)

    fn.params, fn.by_hand = list(model.parameters()), by_hand
    return fn, [make() for _ in range(3)]


@case
def chat_finetune():
    """Llama's own loss on answers alone: prompts and padding have the label -100."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=344,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)

    def fn(ids, labels):
        return model(input_ids=ids, labels=labels).loss

    def by_hand(ids, labels):
        following = F.pad(labels, (0, 1), value=-100)[:, 1:]
        known = following != -100
        return F.cross_entropy(model.lm_head(model.model(ids)[0][known]), following[known])

    def make():
        ids, start = torch.randint(config.vocab_size, (4, 128)), torch.randint(40, 90, (4, 1))
        answer = (torch.arange(128) >= start) & (torch.arange(128) < start + 32)
        return ids, torch.where(answer, ids, -100)

    fn.params, fn.by_hand = list(model.parameters()), by_hand
    return fn, [make() for _ in range(3)]


@case
def radiance_field():
    """A colour network on every sample of every ray; `where` keeps the occupied tenth."""
    torch.manual_seed(0)
    net = mlp(32, 64, 64, 3)

    def render(colour, weight, target):
        return F.mse_loss((colour * weight[..., None]).sum(1), target)

    def fn(features, occupied, weight, target):
        return render(torch.where(occupied[..., None], net(features).sigmoid(), 0), weight, target)

    def by_hand(features, occupied, weight, target):
        colour = features.new_zeros(*occupied.shape, 3)
        colour[occupied] = net(features[occupied]).sigmoid()
        return render(colour, weight, target)

    def make():
        return (
            torch.randn(1024, 64, 32),
            torch.rand(1024, 64) < 0.1,
            torch.rand(1024, 64),
            torch.rand(1024, 3),
        )

    fn.params, fn.by_hand = list(net.parameters()), by_hand
    return fn, [make() for _ in range(3)]


@case
def instance_masks():
    """Boxes and masks are decoded for every anchor, and 2% of the anchors are kept."""
    torch.manual_seed(0)
    anchors = torch.rand(4000, 4) * 100 + 1

    def decode(anchors, deltas, coefficients, prototypes):
        centre, size = (
            anchors[:, :2] + deltas[:, :2] * anchors[:, 2:],
            anchors[:, 2:] * deltas[:, 2:].exp(),
        )
        masks = (coefficients.tanh() @ prototypes.flatten(1)).sigmoid().view(-1, 32, 32)
        return torch.cat([centre - size / 2, centre + size / 2], 1), masks

    def fn(scores, deltas, coefficients, prototypes):
        boxes, masks = decode(anchors, deltas, coefficients, prototypes)
        keep = scores > 0.98
        return boxes[keep], masks[keep]

    def by_hand(scores, deltas, coefficients, prototypes):
        keep = scores > 0.98
        return decode(anchors[keep], deltas[keep], coefficients[keep], prototypes)

    fn.by_hand = by_hand
    return fn, [
        (torch.rand(4000), torch.randn(4000, 4), torch.randn(4000, 32), torch.randn(32, 32, 32))
        for _ in range(3)
    ]


@case
def pair_energy():
    """A network on all pairs of atoms, of which those within a cutoff are summed."""
    torch.manual_seed(0)
    net = mlp(33, 64, 1)

    def fn(features, positions):
        distance = torch.cdist(positions, positions)
        pairs = torch.cat([features[:, None] * features[None], distance[..., None]], -1)
        return net(pairs).squeeze(-1)[distance < 5].mean()

    def by_hand(features, positions):
        distance = torch.cdist(positions, positions)
        i, j = (distance < 5).nonzero(as_tuple=True)
        return net(torch.cat([features[i] * features[j], distance[i, j, None]], -1)).mean()

    fn.params, fn.by_hand = list(net.parameters()), by_hand
    return fn, [
        (torch.randn(256, 32, requires_grad=True), torch.rand(256, 3) * 20) for _ in range(3)
    ]


@case
def nearly_all_kept():
    """Only 3% of the labels are padding, so there is nothing to gain."""
    torch.manual_seed(0)
    head = mlp(128, 128, 2000)

    def fn(hidden, labels):
        return F.cross_entropy(head(hidden), labels, ignore_index=0, label_smoothing=0.1)

    def make():
        return torch.randn(1024, 128, requires_grad=True), torch.randint(1, 2000, (1024,)) * (
            torch.rand(1024) > 0.03
        )

    fn.params, fn.by_hand = list(head.parameters()), fn
    return fn, [make() for _ in range(3)]


if __name__ == "__main__":
    by_hand.main(CASES)
