"""The graphs of Dynamo's that AOTAutograd or Inductor would get wrong, or may refuse."""

from torch import fx

from nzpass._torch import VERSION, dynamo
from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import all_nodes
from nzpass._torch.symbols import bound_symbols
from nzpass.graph.notes import notes, tensors_of, writes_to_shared_input, written_inputs


def obstacle(module: fx.GraphModule, several: bool) -> str:
    """Why the graph has to run in eager, if it has. It may have `several` tracked results."""
    inputs, nodes = module.graph.find_nodes(op="placeholder"), all_nodes(module)
    if any(tensor.is_neg() or tensor.is_conj() for tensor in tensors_of(*inputs)):
        return "Inductor overlooks the negative or conjugate bit of an input such as z.conj().imag"
    if several and any(notes(node).reshapes for node in nodes):
        return "it has several results that need gradients, and changes a tensor's sizes in place"
    own = filter(None, map(dynamo.own_dispatch, tensors_of(*inputs)))
    if several and (kind := "DTensor" * any(map(is_dtensor, tensors_of(*nodes))) or next(own, "")):
        return (
            f"it has a {kind} and several results that each need their own backward. "
            "To have it compiled, detach all but the loss"
        )
    gradients = (node for node in nodes if dynamo.name_of(node) == "_autograd_grad")
    if any(result in inputs for node in gradients for result in tree_leaves(node.args[0])):
        return "it differentiates an input, whose history a compiled graph does not have"
    counts = (symbol for node in nodes for symbol in bound_symbols(node))
    if VERSION < (2, 13) and any(dynamo.shape_env().var_to_range[s].upper == 0 for s in counts):
        return "it asserts that a count is 0, which this torch would believe and not check"
    return ""


def writes_through_aliases(module: fx.GraphModule) -> bool:
    """AOTAutograd refuses some writes to inputs that overlap others, or themselves."""
    inputs = module.graph.find_nodes(op="placeholder")
    written = [inputs[place] for place in written_inputs(module)]
    shared = writes_to_shared_input(module)
    strides = (stride for tensor in tensors_of(*written) for stride in tensor.stride())
    return shared or any(isinstance(stride, int) and stride == 0 for stride in strides)
