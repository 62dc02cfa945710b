"""DETR's post-processing of real detections, and a large masked selection.

    python -m examples.demo

The first run downloads facebook/detr-resnet-50 (170 MB) from the Hugging Face hub.
"""

import torch
from torch.profiler import ProfilerActivity, profile
from transformers.models.detr.modeling_detr import DetrObjectDetectionOutput

import nzpass
from examples import detr
from examples.timing import compiled, race


def show(title, function, *inputs):
    """Compiles `function`, checks it against eager, and prints the report and the speed-ups."""
    print(f"\n=== {title}\n")
    report = nzpass.explain(function)(*inputs)
    print(report)
    assert report.graphs == 1 and "cpp_nzpass_compress" in report.code

    fast = torch.compile(function, backend="nzpass")  # the one line
    torch.testing.assert_close(fast(*inputs), function(*inputs))
    with profile(activities=[ProfilerActivity.CPU]) as run:
        result = fast(*inputs)
    eager_ops = ("aten::nonzero", "aten::index", "aten::masked_select", "nzpass::")
    assert not [event.name for event in run.events() if event.name.startswith(eager_ops)]
    print("\nThe result equals eager's, and the profile has no aten::nonzero.")

    stock = compiled(function, fullgraph=True)
    contenders = {"nzpass": fast, "eager": function, "stock Inductor, fullgraph": stock}
    seconds = race({name: lambda f=f: f(*inputs) for name, f in contenders.items()})
    for name, time in seconds.items():
        ratio = "" if name == "nzpass" else f"   nzpass is {time / seconds['nzpass']:.1f}x as fast"
        print(f"  {name:26}{time * 1e6:9.0f} us{ratio}")
    return result


def main():
    processor, names, outputs = detr.detect()

    def post_process(logits, boxes, sizes):
        outputs = DetrObjectDetectionOutput(logits=logits, pred_boxes=boxes)
        return processor.post_process_object_detection(outputs, threshold=0.9, target_sizes=sizes)

    results = show("transformers' post_process_object_detection", post_process, *outputs)
    print()
    for photograph, found in zip(detr.PHOTOGRAPHS, results, strict=True):
        pairs = zip(found["labels"].tolist(), found["scores"].tolist(), strict=True)
        print(
            f"  {photograph}:", ", ".join(f"{names[str(i)]} {p:.2f}" for i, p in pairs) or "nothing"
        )

    def above(x):
        return x[x > 0.5]

    show("x[x > 0.5] on 2^22 float32", above, torch.rand(2**22))


if __name__ == "__main__":
    main()
