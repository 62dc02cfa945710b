"""Whole programs with data-dependent shapes, written the natural way.

Each gives a function, and three sets of inputs with the same shapes. A training program returns its
loss, and is timed with its backward; `fn.params` lists its parameters.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

CASES: dict[str, Callable] = {}


def case(f):
    CASES[f.__name__] = f
    return f


@case
def sphere_trace():
    """A ray marcher with `while active.any()` and an active set, 256 x 256 rays."""
    torch.manual_seed(0)
    rays = 65536

    def sdf(p):
        ball = p.norm(dim=-1) - 1.0
        floor = p[:, 1] + 1.0
        return torch.minimum(ball, floor)

    def fn(origin, direction):
        t = origin.new_zeros(len(origin))
        active = origin.new_ones(len(origin), dtype=torch.bool)
        steps = 0
        while active.any() and steps < 48:
            dist = sdf(origin[active] + t[active, None] * direction[active])
            t[active] += dist
            active[active.clone()] = (dist > 1e-3) & (t[active] < 20)
            steps += 1
        return t

    def make():
        d = F.normalize(torch.cat([torch.rand(rays, 2) - 0.5, torch.ones(rays, 1)], 1), dim=1)
        return torch.tensor([0.0, 0.0, -3.0]).repeat(rays, 1), d

    return fn, [make() for _ in range(3)]


@case
def detection_filter():
    """Confidence filter, early exit, in-place box conversion and class-aware NMS for each image."""
    import torchvision

    torch.manual_seed(0)
    batch = 4

    def fn(pred):
        results = []
        for x in pred:
            x = x[x[:, 4] > 0.25]
            if not len(x):
                results.append(x.new_zeros(0, 6))
                continue
            x[:, 5:] *= x[:, 4:5]
            x[:, :4] = torch.cat([x[:, :2] - x[:, 2:4] / 2, x[:, :2] + x[:, 2:4] / 2], 1)
            conf, cls = x[:, 5:].max(1, keepdim=True)
            x = torch.cat([x[:, :4], conf, cls.float()], 1)[conf.view(-1) > 0.25]
            keep = torchvision.ops.nms(x[:, :4] + x[:, 5:6] * 4096, x[:, 4], 0.45)
            results.append(x[keep[:300]])
        return results

    def make():
        p = torch.rand(batch, 25200, 85)
        p[..., :2] *= 640
        p[..., 2:4] = p[..., 2:4] * 100 + 10
        p[..., 4] = (torch.randn(batch, 25200) * 2 - 6).sigmoid()
        return (p,)

    return fn, [make() for _ in range(3)]


@case
def anchor_loss():
    """Anchor matching, a focal loss, and `if pos.sum() > 0` for the boxes; with backward."""
    from torchvision.ops import box_iou, sigmoid_focal_loss

    torch.manual_seed(0)
    batch, n, classes, objects = 2, 30000, 20, 12

    def boxes(*shape):
        corner = torch.rand(*shape, 2) * 500
        return torch.cat([corner, corner + 40 + torch.rand(*shape, 2) * 100], -1)

    anchors = boxes(n)

    def fn(logits, deltas, gt, labels):
        total = 0.0
        for b in range(len(logits)):
            real = labels[b] >= 0
            gt_boxes, gt_labels = gt[b][real], labels[b][real]
            iou, match = box_iou(anchors, gt_boxes).max(1)
            pos, valid = iou >= 0.5, (iou >= 0.5) | (iou < 0.4)
            target = torch.zeros_like(logits[b])
            target[pos, gt_labels[match[pos]]] = 1.0
            loss = sigmoid_focal_loss(logits[b][valid], target[valid], reduction="sum")
            if pos.sum() > 0:
                loss = loss + F.smooth_l1_loss(
                    deltas[b][pos], (gt_boxes[match[pos]] - anchors[pos]) / 100, reduction="sum"
                )
            total = total + loss / pos.sum().clamp(min=1)
        return total / len(logits)

    def make():
        labels = torch.randint(classes, (batch, objects))
        labels[torch.arange(objects) >= torch.randint(3, objects, (batch, 1))] = -1
        logits = (torch.randn(batch, n, classes) - 3).requires_grad_()
        return logits, torch.randn(batch, n, 4, requires_grad=True), boxes(batch, objects), labels

    return fn, [make() for _ in range(3)]


@case
def moe_train():
    """Top-2 of 8 experts, a Python loop over the experts that got tokens; forward and backward."""
    torch.manual_seed(0)
    tokens, d, h, n = 2048, 128, 256, 8
    router = nn.Linear(d, n, bias=False)
    experts = nn.ModuleList(
        nn.Sequential(nn.Linear(d, h), nn.GELU(), nn.Linear(h, d)) for _ in range(n)
    )

    def fn(x, target):
        weight, choice = router(x).softmax(-1).topk(2, dim=-1)
        weight = weight / weight.sum(-1, keepdim=True)
        out = torch.zeros_like(x)
        for e in choice.unique().tolist():
            token, slot = torch.where(choice == e)
            out.index_add_(0, token, experts[e](x[token]) * weight[token, slot, None])
        return F.mse_loss(out, target)

    fn.params = [*router.parameters(), *experts.parameters()]
    return fn, [(torch.randn(tokens, d), torch.randn(tokens, d)) for _ in range(3)]


@case
def voxelise():
    """Range crop, unique(dim=0, return_inverse) and a scatter mean of a 120k-point sweep."""
    torch.manual_seed(0)
    n = 120000

    def fn(points):
        inside = (points[:, :2].abs() < 50).all(1) & (points[:, 2] > -3) & (points[:, 2] < 3)
        points = points[inside]
        coords = torch.floor(points[:, :3] * 2).long()
        voxels, inverse, counts = torch.unique(
            coords, dim=0, return_inverse=True, return_counts=True
        )
        sums = points.new_zeros(len(voxels), 4).index_add_(0, inverse, points)
        return voxels, sums / counts[:, None]

    return fn, [(torch.randn(n, 4) * torch.tensor([20.0, 20.0, 1.0, 1.0]),) for _ in range(3)]


@case
def auroc_ap():
    """AUROC and average precision: sort, then where on the distinct scores."""
    torch.manual_seed(0)
    n = 500000

    def fn(score, label):
        known = label >= 0
        score, label = score[known], label[known]
        score, order = score.sort(descending=True)
        label = label[order]
        distinct = torch.where(score[1:] != score[:-1])[0]
        ends = F.pad(distinct, (0, 1), value=label.numel() - 1)
        tp = label.cumsum(0)[ends]
        fp = ends + 1 - tp
        tpr, fpr = F.pad(tp / tp[-1], (1, 0)), F.pad(fp / fp[-1], (1, 0))
        return torch.trapz(tpr, fpr), (tpr.diff() * tp / (tp + fp)).sum()

    def make():
        label = (torch.rand(n) < 0.1).long()
        score = (torch.randn(n) + label).sigmoid().half().float()
        label[torch.rand(n) < 0.05] = -1
        return score, label

    return fn, [make() for _ in range(3)]


@case
def recsys_dedup():
    """Drop padding, embed and project each distinct id once, pool for each user; with backward."""
    torch.manual_seed(0)
    users, history, items, d = 2048, 100, 100000, 32
    table, project = nn.Embedding(items, d), nn.Linear(d, d)

    def fn(ids, candidate, clicked):
        real = ids != 0
        lengths = real.sum(1)
        distinct, inverse = ids[real].unique(return_inverse=True)
        vectors = project(table(distinct)).relu()[inverse]
        user = torch.repeat_interleave(torch.arange(len(ids), device=ids.device), lengths)
        pooled = (
            vectors.new_zeros(len(ids), d).index_add(0, user, vectors)
            / lengths.clamp(min=1)[:, None]
        )
        return F.binary_cross_entropy_with_logits((pooled * table(candidate)).sum(1), clicked)

    def make():
        ids = (items ** torch.rand(users, history)).long().clamp(1, items - 1)
        ids[torch.arange(history) >= torch.randint(history, (users, 1))] = 0
        return ids, torch.randint(items, (users,)), (torch.rand(users) < 0.2).float()

    fn.params = [table.weight, *project.parameters()]
    return fn, [make() for _ in range(3)]


@case
def splat_densify():
    """Gaussian splats: frustum culling, gradient statistics, then clone, split and prune."""
    torch.manual_seed(0)
    n = 200000

    def fn(xyz, log_scale, opacity, colour, accum, seen, screen_grad, noise):
        z = xyz[:, 2] + 4
        visible = (z > 0.2) & ((xyz[:, :2] / z[:, None]).abs() < 0.5).all(1)
        accum, seen = accum.clone(), seen.clone()
        accum[visible] += screen_grad[visible].norm(dim=-1)
        seen[visible] += 1
        grad = accum / seen
        grad[grad.isnan()] = 0.0
        big = log_scale.exp().max(1).values > 0.05
        clone, split = (grad > 2) & ~big, (grad > 2) & big
        offset = noise[split] * log_scale[split].exp()
        xyz = torch.cat([xyz[~split], xyz[clone], xyz[split] + offset, xyz[split] - offset])
        log_scale = torch.cat(
            [log_scale[~split], log_scale[clone], (log_scale[split] - 0.47).repeat(2, 1)]
        )
        opacity = torch.cat([opacity[~split], opacity[clone], opacity[split].repeat(2)])
        colour = torch.cat([colour[~split], colour[clone], colour[split].repeat(2, 1, 1)])
        keep = opacity.sigmoid() > 0.05
        return xyz[keep], log_scale[keep], opacity[keep], colour[keep], accum, seen

    def make():
        seen = torch.randint(3, (n,)).float()
        return (
            torch.randn(n, 3) * 2,
            torch.randn(n, 3) - 4,
            torch.randn(n) * 2,
            torch.randn(n, 4, 3),
            seen * torch.rand(n) * 2,
            seen,
            torch.randn(n, 2),
            torch.randn(n, 3),
        )

    return fn, [make() for _ in range(3)]
