"""Detection post-processing: threshold every anchor and class, keep the best, decode their boxes.

python -m examples.detection
"""

import torch

import nzpass
from examples.checking import check_and_time


def detections(logits, offsets, anchors, threshold=0.3, most=300):
    scores = logits.sigmoid()
    anchor, label = torch.where(scores > threshold)
    scores, best = scores[anchor, label].topk(min(most, anchor.shape[0]))
    anchor, label = anchor[best], label[best]
    centres = anchors[anchor, :2] + offsets[anchor, :2] * anchors[anchor, 2:]
    sizes = anchors[anchor, 2:] * offsets[anchor, 2:].exp()
    return torch.cat([centres - sizes / 2, centres + sizes / 2], 1), scores, label


if __name__ == "__main__":
    torch.manual_seed(0)
    inputs = torch.randn(20_000, 80) - 4, torch.randn(20_000, 4) / 5, torch.rand(20_000, 4) * 200
    print(nzpass.explain(detections)(*inputs), end="\n\n")
    check_and_time(detections, *inputs)
