"""Runs the pretrained DETR on real photographs, to give the demo its input.

The checkpoint names its backbone's weights as timm does. They are renamed for the ResNet in
transformers, so that neither timm nor torchvision has to be installed.
"""

import json
import re
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from skimage import data
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig
from transformers.models.detr.image_processing_pil_detr import DetrImageProcessorPil

CHECKPOINT = "facebook/detr-resnet-50"
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")  # they ship with scikit-image

_PARTS = {"conv": "convolution", "bn": "normalization"}


def _renamed(key):
    found = re.fullmatch(
        r"model\.backbone\.conv_encoder\.model\.(?:layer(\d)\.(\d)\.)?(conv|bn|downsample\.)(\d)(.*)",
        key,
    )
    if not found:
        return key
    stage, block, kind, number, tensor = found.groups()
    if stage is None:
        return f"model.backbone.model.embedder.embedder.{_PARTS[kind]}{tensor}"
    if kind in _PARTS:
        part = f"layer.{int(number) - 1}.{_PARTS[kind]}"
    else:
        part = f"shortcut.{list(_PARTS.values())[int(number)]}"
    return f"model.backbone.model.encoder.stages.{int(stage) - 1}.layers.{block}.{part}{tensor}"


def detect():
    """The processor, the class names, and the model's logits, boxes and image sizes."""
    names = json.loads(Path(hf_hub_download(CHECKPOINT, "config.json")).read_text())["id2label"]
    weights = load_file(hf_hub_download(CHECKPOINT, "model.safetensors"))
    config = DetrConfig(
        backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=len(names)
    )
    model, loading = DetrForObjectDetection.from_pretrained(
        None,
        config=config,
        use_kernels=False,
        state_dict={
            _renamed(key): tensor for key, tensor in weights.items() if "num_batches" not in key
        },
        output_loading_info=True,
    )
    assert not loading["missing_keys"], loading["missing_keys"]

    processor = DetrImageProcessorPil(size={"shortest_edge": 480, "longest_edge": 800})
    images = [getattr(data, name)() for name in PHOTOGRAPHS]
    with torch.no_grad():
        outputs = model.eval()(**processor(images=images, return_tensors="pt"))
    sizes = torch.tensor([image.shape[:2] for image in images])
    return processor, names, (outputs.logits, outputs.pred_boxes, sizes)
