"""Calls of the data-dependent code in transformers, torchvision and PyG.

Each gives a function, and three sets of inputs with the same shapes.
"""

from collections.abc import Callable

import torch

CASES: dict[str, Callable] = {}


def case(f):
    CASES[f.__name__] = f
    return f


@case
def hf_suppress_tokens():
    """SuppressTokensLogitsProcessor on a vocabulary of Whisper's size: an isin."""
    from transformers import SuppressTokensLogitsProcessor

    torch.manual_seed(0)
    vocab = 51865
    tokens = torch.randperm(vocab)[:88]
    processor = SuppressTokensLogitsProcessor(tokens.tolist(), tokens.device)

    def fn(input_ids, scores):
        return processor(input_ids, scores)

    return fn, [(torch.randint(vocab, (8, 16)), torch.randn(8, vocab)) for _ in range(3)]


@case
def hf_fastspeech2_length_regulator():
    """FastSpeech2's length regulator: a repeat_interleave for each sample."""
    from transformers.models.fastspeech2_conformer.modeling_fastspeech2_conformer import (
        length_regulator,
    )

    torch.manual_seed(0)

    def fn(embeddings, durations):
        return length_regulator(embeddings, durations)

    return fn, [
        (torch.randn(8, 128, 384), torch.randint(longest, (8, 128))) for longest in (10, 6, 14)
    ]


@case
def hf_detr_post_process():
    """DETR's post-processing: three selections for each image."""
    import PIL  # noqa: F401  (both processors need Pillow; this gives the plain ModuleNotFoundError)
    from transformers.models.detr.modeling_detr import DetrObjectDetectionOutput
    from transformers.utils import is_torchvision_available

    if is_torchvision_available():
        from transformers.models.detr.image_processing_detr import DetrImageProcessor as Processor
    else:
        from transformers.models.detr.image_processing_pil_detr import (
            DetrImageProcessorPil as Processor,
        )

    torch.manual_seed(0)
    processor = Processor()

    def fn(logits, boxes, target_sizes):
        outputs = DetrObjectDetectionOutput(logits=logits, pred_boxes=boxes)
        return processor.post_process_object_detection(
            outputs, threshold=0.5, target_sizes=target_sizes
        )

    return fn, [
        (torch.randn(8, 100, 92) * scale, torch.rand(8, 100, 4), torch.randint(480, 1333, (8, 2)))
        for scale in (3.0, 2.0, 5.0)
    ]


@case
def hf_mixtral_moe():
    """Mixtral's sparse block: a Python loop over nonzero, with a where for each expert."""
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    torch.manual_seed(0)
    config = MixtralConfig(
        hidden_size=128, intermediate_size=256, num_local_experts=8, experts_implementation="eager"
    )
    block = MixtralSparseMoeBlock(config).eval().requires_grad_(False)
    for parameter in block.parameters():
        parameter.normal_(std=0.05)

    def fn(hidden_states):
        return block(hidden_states)

    return fn, [(torch.randn(4, 128, 128),) for _ in range(3)]


@case
def hf_flash_attention_unpad_pad():
    """Flash attention's unpad and pad, around a layer norm: nonzero, a gather and a scatter."""
    from transformers.modeling_flash_attention_utils import _pad_input, _unpad_input

    torch.manual_seed(0)
    batch, length, width = 16, 256, 256

    def fn(hidden_states, attention_mask):
        tokens, indices, cu_seqlens, _, used = _unpad_input(hidden_states, attention_mask)
        tokens = torch.nn.functional.layer_norm(tokens, (width,))
        return _pad_input(tokens, indices, batch, length), cu_seqlens, used

    def make(shortest):
        lengths = torch.randint(shortest, length + 1, (batch, 1))
        return torch.randn(batch, length, width), (torch.arange(length) < lengths).long()

    return fn, [make(shortest) for shortest in (64, 8, 192)]


@case
def hf_llava_merge():
    """Llava's masked_scatter of image features into the placeholder tokens."""
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaModel

    torch.manual_seed(0)
    batch, length, width, patches, image_token = 4, 1024, 256, 576, 999
    tiny = {"intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(hidden_size=32, image_size=28, patch_size=14, **tiny),
        text_config=LlamaConfig(vocab_size=1000, hidden_size=width, **tiny),
        image_token_index=image_token,
    )
    model = LlavaModel(config).eval().requires_grad_(False)

    def fn(input_ids, image_features):
        embeds = model.get_input_embeddings()(input_ids)
        mask = model.get_placeholder_mask(
            input_ids, inputs_embeds=embeds, image_features=image_features
        )
        return embeds.masked_scatter(mask, image_features)

    def make():
        offset = torch.arange(length) - torch.randint(length - patches, (batch, 1))
        input_ids = torch.randint(image_token, (batch, length))
        input_ids[(offset >= 0) & (offset < patches)] = image_token
        return input_ids, torch.randn(batch, patches, width)

    return fn, [make() for _ in range(3)]


@case
def tv_retinanet_postprocess():
    """RetinaNet's post-processing: a threshold, a top-k of a count, and NMS."""
    from torchvision.models.detection import RetinaNet

    torch.manual_seed(0)
    batch, classes, levels = 2, 91, (32 * 32 * 9, 16 * 16 * 9, 8 * 8 * 9)
    backbone = torch.nn.Identity()
    backbone.out_channels = 8
    model = RetinaNet(backbone, num_classes=classes).eval()

    def fn(logits, regression, anchors):
        head_outputs = {
            "cls_logits": logits.split(levels, dim=1),
            "bbox_regression": regression.split(levels, dim=1),
        }
        return model.postprocess_detections(
            head_outputs, [anchors.split(levels)] * batch, [(256, 256)] * batch
        )

    def make(bias):
        corner = torch.rand(sum(levels), 2) * 224
        anchors = torch.cat([corner, corner + 16 + torch.rand(sum(levels), 2) * 96], dim=1)
        return (
            torch.randn(batch, sum(levels), classes) + bias,
            torch.randn(batch, sum(levels), 4) * 0.2,
            anchors,
        )

    return fn, [make(bias) for bias in (-6.2, -6.8, -6.05)]


@case
def tv_retinanet_loss():
    """RetinaNet's losses: masked reads and writes, and reductions."""
    from torchvision.models.detection.retinanet import RetinaNetHead

    torch.manual_seed(0)
    batch, count, classes, objects = 2, 12096, 20, 16
    head = RetinaNetHead(in_channels=8, num_anchors=9, num_classes=classes).eval()

    def fn(logits, regression, anchors, boxes, labels, matched):
        targets = [{"boxes": boxes[i], "labels": labels[i]} for i in range(batch)]
        head_outputs = {"cls_logits": logits, "bbox_regression": regression}
        return head.compute_loss(targets, head_outputs, [anchors] * batch, list(matched.unbind(0)))

    def random_boxes(*shape):
        corner = torch.rand(*shape, 2) * 224
        return torch.cat([corner, corner + 16 + torch.rand(*shape, 2) * 96], dim=-1)

    def make(foreground):
        draw = torch.rand(batch, count)
        unmatched = torch.where(draw < 3 * foreground, -2, -1)  # -2 is ignored, -1 is background.
        return (
            torch.randn(batch, count, classes) - 4,
            torch.randn(batch, count, 4) * 0.2,
            random_boxes(count),
            random_boxes(batch, objects),
            torch.randint(classes, (batch, objects)),
            torch.where(draw < foreground, torch.randint(objects, (batch, count)), unmatched),
        )

    return fn, [make(foreground) for foreground in (0.01, 0.003, 0.03)]


@case
def pyg_subgraph():
    """subgraph with a node mask, and relabelling."""
    from torch_geometric.utils import subgraph

    torch.manual_seed(0)
    nodes, edges = 20_000, 200_000

    def fn(subset, edge_index, edge_attr):
        return subgraph(subset, edge_index, edge_attr, relabel_nodes=True, num_nodes=nodes)

    return fn, [
        (torch.rand(nodes) < keep, torch.randint(nodes, (2, edges)), torch.randn(edges, 8))
        for keep in (0.5, 0.2, 0.8)
    ]


@case
def pyg_gcn_conv():
    """GCNConv on a weighted graph with some self loops."""
    from torch_geometric.nn import GCNConv

    torch.manual_seed(0)
    nodes, edges = 5_000, 40_000
    conv = GCNConv(64, 32).eval().requires_grad_(False)

    def fn(x, edge_index, edge_weight):
        return conv(x, edge_index, edge_weight)

    def make(loops):
        source = torch.randint(nodes, (edges,))
        edge_index = torch.stack([source, (source + torch.randint(1, nodes, (edges,))) % nodes])
        # At most one loop a node: with several, the weight that survives is unspecified.
        edge_index[:, torch.randperm(edges)[:loops]] = torch.randperm(nodes)[:loops]
        return torch.randn(nodes, 64), edge_index, torch.rand(edges) + 0.1

    return fn, [make(loops) for loops in (500, 25, 3000)]


@case
def pyg_coalesce():
    """coalesce on edges with duplicates: a sort, a mask and a branch."""
    from torch_geometric.utils import coalesce

    torch.manual_seed(0)
    nodes, edges = 10_000, 100_000

    def fn(edge_index, edge_attr):
        return coalesce(edge_index, edge_attr, num_nodes=nodes)

    def make(distinct):
        edge_index = torch.randint(nodes, (2, distinct))[:, torch.randint(distinct, (edges,))]
        return edge_index, torch.randn(edges, 4)

    return fn, [make(distinct) for distinct in (100_000, 30_000, 400_000)]
