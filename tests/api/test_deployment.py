"""Export, AOTInductor, and torch's other ways to run a compiled model."""

import zipfile

import pytest
import torch
from torch import nn

import nzpass
from tests.api.test_api import python
from tests.harness import EAGER_OPS, numbered, ops_run, quick, random_mask


def wide():
    """Over a megabyte of parameters, which is DDP's least bucket."""
    return nn.Sequential(nn.Linear(8, 20_000), nn.Linear(20_000, 8))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = wide(), wide()

    def forward(self, x, mask, ids):
        kept = self.first(x)[mask]
        heads = kept.view(-1, 2, 4).transpose(0, 1) + 1
        folded = heads.reshape(2, 2 * kept.shape[0], 2) * 2
        spread = x.masked_scatter(mask[:, None], self.second(kept).float())
        found = torch.isin(ids, ids[:20]) & (ids > 3)
        return folded, spread, x[x > 50].sum(), ids.unique(), found.nonzero()


def example(rows=30, density=0.5):
    return numbered((rows, 8)), random_mask(rows, density), torch.randint(40, [rows])


def rewritten(model):
    rows = torch.export.Dim("rows", min=21)
    return nzpass.rewrite(torch.export.export(model, example(), dynamic_shapes=[{0: rows}] * 3))


def test_export_rewrite_save_and_load_in_a_new_process(tmp_path):
    model, inputs = Model(), example(40)
    torch.export.save(rewritten(model), tmp_path / "model.pt2")
    torch.save((inputs, model(*inputs)), tmp_path / "data.pt")
    code = """
import torch, nzpass
inputs, wanted = torch.load("data.pt")
torch.set_num_threads(1)  # as in the test, so that products round alike
torch.testing.assert_close(torch.export.load("model.pt2").module()(*inputs), wanted)
print("same")
"""
    assert python(code, tmp_path).endswith("same")


def test_an_aotinductor_package_holds_the_kernels(tmp_path):
    model, path = Model(), str(tmp_path / "model.pt2")
    with torch.no_grad():
        torch._inductor.aoti_compile_and_package(rewritten(model), package_path=path)
        sets = [example(40, density) for density in (0.5, 0, 1)]
        torch.save([(inputs, model(*inputs)) for inputs in sets], tmp_path / "data.pt")
    code = """
import sys, torch
from torch.profiler import profile
package = torch._inductor.aoti_load_package("model.pt2")
with profile() as run:
    for inputs, wanted in torch.load("data.pt"):
        torch.testing.assert_close(package(*inputs), wanted, rtol=1e-4, atol=1e-3)
print("nzpass" in sys.modules, {"aten::nonzero", "aten::_unique2"} & {e.name for e in run.events()})
"""
    assert python(code, tmp_path).endswith("False set()")
    with zipfile.ZipFile(path) as package:
        sources = [package.read(name) for name in package.namelist() if name.endswith(".cpp")]
    assert any(b"nzpass::gt(" in source for source in sources)  # a predicate inside its scan


@pytest.mark.parametrize("mode", quick([torch.inference_mode], [lambda: torch.autocast("cpu")]))
def test_module_compile_with_dynamic_shapes(mode):
    model, reference = Model(), Model()
    reference.load_state_dict(model.state_dict())
    model.compile(backend="nzpass", dynamic=True, options={"strict": True})
    with mode():
        model(*example())
        inputs = example(45)
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(model(*inputs), reference(*inputs), rtol=0.05, atol=1)
            assert not EAGER_OPS & ops_run(lambda: model(*inputs))


@pytest.mark.parametrize("bucket_megabytes", [pytest.param(25, marks=pytest.mark.slow), 1])
def test_ddp(tmp_path, bucket_megabytes):
    model, reference, inputs = Model(), Model(), example()
    reference.load_state_dict(model.state_dict())
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket_megabytes)
        fast = torch.compile(wrapped, backend="nzpass")
        for each in (fast, reference):
            sum(result.mean() for result in each(*inputs)[:2]).backward()
        gradients = ([p.grad for p in each.parameters()] for each in (model, reference))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)
        assert not EAGER_OPS & ops_run(lambda: fast(*inputs))
    finally:
        torch.distributed.destroy_process_group()


class Detector(nn.Module):
    def __init__(self, suppress):
        super().__init__()
        self.suppress = suppress

    def forward(self, boxes, scores, labels):
        sure = scores > 0.5
        boxes, scores, labels = boxes[sure], scores[sure], labels[sure]
        keep = self.suppress(boxes, scores, labels)
        return boxes[keep], scores[keep], labels[keep]


def detections(confident):
    corners, scores = torch.rand(50, 2) * 50, torch.rand(50) * 0.4
    scores[:confident] += 0.55
    return torch.cat([corners, corners + 30], 1), scores, torch.randint(3, [50])


@pytest.mark.parametrize("batched", quick([True], [False]))
def test_a_detector_runs_as_a_package(tmp_path, batched):
    ops = pytest.importorskip("torchvision.ops")
    model = Detector(
        lambda boxes, scores, labels: (
            ops.batched_nms(boxes, scores, labels, 0.3) if batched else ops.nms(boxes, scores, 0.3)
        )
    )
    program, path = nzpass.export(model, detections(20)), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    for run in (program.module(), torch._inductor.aoti_load_package(path)):
        for confident in (0, 1, 2, 50):
            inputs = detections(confident)
            torch.testing.assert_close(run(*inputs), model(*inputs))


def test_an_arm_with_a_constant_runs_as_a_package(tmp_path):
    def strongest(boxes, scores, labels):
        if scores.numel() == 0:
            return torch.tensor([], dtype=torch.int64)
        shifted = scores * torch.tensor(2).to(scores) - scores.new_tensor([0.5, 0.25]).sum()
        return (shifted >= shifted.max() - 0.3).nonzero()[:, 0]

    model, path = Detector(strongest), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(
        nzpass.export(model, detections(20)), package_path=path
    )
    package = torch._inductor.aoti_load_package(path)
    for inputs in map(detections, (0, 1, 50)):
        torch.testing.assert_close(package(*inputs), model(*inputs))
