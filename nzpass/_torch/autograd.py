"""AOTAutograd's partitioner, and the state of autograd's engine."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._functorch.compile_utils import fx_graph_cse
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import Guard
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy

from nzpass._torch import reliances

AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
PARTITIONER = "custom_partitioner_fn"

functorch_config: Any = torch._functorch.config  # type: ignore[attr-defined]
running_node = torch._C._current_autograd_node
enter_autocast, exit_autocast = torch.amp._enter_autocast, torch.amp._exit_autocast
set_grad_enabled = torch._C._set_grad_enabled
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def _merges_counts(joint: fx.Graph) -> bool:
    """Inductor fails if the partitioner merges two masks, or two reads, with a symbol each."""

    def definitions(graph: fx.Graph) -> int:
        return sum(bool(node.meta.get("unbacked_bindings")) for node in graph.nodes)

    return 1 < definitions(joint) != definitions(fx_graph_cse(joint))


class Partitioner(CustomPartitionerFn):
    """The user's partitioner or Inductor's, between two edits. `key` stands for those in caches."""

    keeps_equal_nodes = False

    def __init__(
        self,
        patches: dict[str, Any],
        before: Callable[[fx.Graph, int], Any],
        after: Callable[[fx.Graph, fx.Graph, Any], None],
        key: object,
    ) -> None:
        self.users = patches.get(PARTITIONER, getattr(config, PARTITIONER))
        self.before, self.after, self.key = before, after, key

    def __call__(self, gm: fx.GraphModule, joint_inputs: Any, **kwargs: Any) -> Any:
        state = self.before(gm.graph, kwargs["num_fwd_outputs"])
        partition = self.users or min_cut_rematerialization_partition
        keeps = self.keeps_equal_nodes or _merges_counts(gm.graph)
        with functorch_config.patch({"cse": False} if keeps else {}):
            forward, backward = partition(gm, joint_inputs, **kwargs)
        self.after(forward.graph, backward.graph, state)
        forward.recompile()
        return forward, backward

    def uuid(self) -> Any:
        keys = self.key, self.users.uuid() if self.users else ""
        return None if None in keys else keys


def is_checkpointed(node: fx.Node) -> bool:
    recomputed = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
    return node.meta.get("recompute") in recomputed


def checkpointed_body(node: fx.Node) -> fx.GraphModule | None:
    """The subgraph that a node of Dynamo's graph runs under activation checkpointing."""
    if node.target is not torch.ops.higher_order.tag_activation_checkpoint:
        return None
    return getattr(node.graph.owning_module, str(node.all_input_nodes[0].target))  # type: ignore[no-any-return]


def recompute(node: fx.Node) -> None:
    """Puts a node of Dynamo's graph under activation checkpointing."""
    node.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": 0}


def forbid_recomputing(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def has_hooks(module: torch.nn.Module) -> bool:
    forward = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return forward + len(module._backward_hooks) + len(module._backward_pre_hooks) > 0


def registered(module: torch.nn.Module) -> dict[str, Any]:
    """A module's own parameters, buffers and modules."""
    return {**module._parameters, **module._buffers, **module._modules}


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def guard_forward_mode() -> None:
    """Has the frame that is being compiled compile again when forward mode starts or ends."""
    install_guard(Guard(GlobalStateSource(), GuardBuilder.DUAL_LEVEL))  # type: ignore[arg-type]


def saving_through_hooks() -> bool:
    """Whether the user decides how tensors are saved, as activation checkpointing does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def without_saving_hooks() -> contextlib.AbstractContextManager[Any]:
    """Keeps fake tensors from the hooks of a checkpoint that the compiled function runs under."""
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)
    return hooks if saving_through_hooks() else contextlib.nullcontext()


def versions(values: Any) -> list[int]:
    return [t._version for t in values if isinstance(t, torch.Tensor) and not t.is_inference()]


def set_versions(values: Any, numbers: list[int]) -> None:
    tensors = tuple(t for t in values if isinstance(t, torch.Tensor) and not t.is_inference())
    torch._C._autograd._unsafe_set_version_counter(tensors, tuple(numbers))


def is_compiled(step: Any) -> bool:
    return type(step).__name__ == f"{reliances.COMPILED_FUNCTION}Backward"


def above_autograd() -> contextlib.AbstractContextManager[Any]:
    """Lets a kernel use autograd, which its caller may have switched off in the dispatcher."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    devices = filter(torch.is_autocast_enabled, AUTOCAST_DEVICES)
    return tuple((device, torch.get_autocast_dtype(device)) for device in devices)


@contextlib.contextmanager
def autocasting(state: tuple[tuple[str, torch.dtype], ...]) -> Iterator[None]:
    """Autocast as it was in `autocast_state`."""
    with contextlib.ExitStack() as scope:
        for device, _ in autocast_state():
            scope.enter_context(torch.autocast(device, enabled=False))
        for device, dtype in state:
            scope.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield
