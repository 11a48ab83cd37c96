"""Turns a compiled, lazy, training or quantization-prepared model into a plain eval-mode module.

These steps change the user's model in place, so the caller must wrap them in `state.preserved`.
Steps that change a graph work on a copy.
"""

import copy

from torch.fx import GraphModule, Node
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin

from etprof.errors import EtprofError, stage
from etprof.model import graph
from etprof.model.inputs import Batch
from etprof.records.program import DEFAULT_METHOD
from etprof.upstream import methods, private
from etprof.upstream.compiled_modules import is_compiled, uncompile

RUNNING = "Running the model in PyTorch"
EXAMPLE_ADVICE = "check that model(*args, **kwargs) runs on the example input"


def make_plain(
    model: Module, example: Batch, method: str = DEFAULT_METHOD
) -> tuple[Module, list[str]]:
    """The module to measure, whose `forward` is `method`, and notes on how it was changed."""
    notes = []
    with stage("Reading the model", "pass a model whose eval() works"):
        if any(map(is_compiled, model.modules())):
            model = uncompile(model)
            notes.append(
                "The model uses torch.compile, so the module inside it was profiled, and PyTorch's "
                "times are eager ones. compare(torch_compile=True) times it compiled."
            )
        was_training = _is_training(model)
        if any(_is_prepared(each) or _training_nodes(each) for each in model.modules()):
            model = _copy_sharing_weights(model)
        if _is_prepared(model):
            from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

            model = convert_pt2e(model)
            notes.append("The model was prepared for quantization, so a copy was converted.")
        _set_eval_mode(model)
        _refresh_derived_weights(model)
        if was_training:
            notes.append(
                "The model was in train mode. It was profiled in eval mode, and left as it was."
            )
    if method != DEFAULT_METHOD:
        _check_method(model, method)
        model = methods.with_forward(model, method)
    if any(map(_is_lazy, model.modules())):
        batch = example.copy()
        with stage(RUNNING, EXAMPLE_ADVICE):
            model(*batch.args, **batch.kwargs)
        notes.append(
            "The model's lazy modules had no weights yet. They were profiled with random weights, "
            "and your model was left uninitialized."
        )
    return model, notes


def has_method(model: object, name: str) -> bool:
    """Whether it is a module with a method of that name. A submodule does not count."""
    found = getattr(model, name, None) if isinstance(model, Module) else None
    return callable(found) and not isinstance(found, Module)


def _check_method(model: Module, method: object) -> None:
    if isinstance(method, str) and has_method(model, method):
        return
    cause = f"{type(model).__name__} has no method {method!r}"
    if method in [name for name, _ in model.named_modules()][1:]:
        advice = f"pass the submodule itself as the model: model.get_submodule({method!r})"
    else:
        defined = [name for name, each in vars(type(model)).items() if callable(each)]
        public = {name for name in defined if not name.startswith("_")}
        advice = f"method= one of {sorted(public | {DEFAULT_METHOD})}"
    raise EtprofError("Choosing the method", cause, advice)


def _is_lazy(module: Module) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()


def _is_prepared(module: Module) -> bool:
    """Whether it is a graph with observers, as `prepare_pt2e` and `prepare_qat_pt2e` return."""
    has_observers = any(hasattr(child, "calculate_qparams") for child in module.children())
    return has_observers and is_exported(module)


def is_exported(module: Module) -> bool:
    """Whether it is a graph of ATen operators, as `ExportedProgram.module()` returns."""
    if not isinstance(module, GraphModule):
        return False
    return any(isinstance(node.target, private.OpOverload) for node in module.graph.nodes)


def _is_training(module: Module) -> bool:
    """Detect train mode. An exported graph's `training` flags are always set: check its nodes."""
    if is_exported(module):
        return bool(_training_nodes(module))
    return module.training or any(map(_is_training, module.children()))


def _training_nodes(module: Module) -> dict[Node, int]:
    """Map each dropout or batch norm node in train mode to the index of its training argument."""
    found = {}
    for node in module.graph.nodes if isinstance(module, GraphModule) else ():
        if not isinstance(node.target, private.OpOverload):
            continue
        names = [argument.name for argument in graph.schema(node).arguments]
        given = dict(zip(names, node.args))
        # A batch norm that keeps no statistics uses the batch's in eval mode too.
        if given.get("training") and given.get("running_mean") is not None:
            found[node] = names.index("training")
        elif given.get("train"):
            found[node] = names.index("train")
    return found


def _set_eval_mode(model: Module) -> None:
    for module in model.modules():
        if isinstance(module, GraphModule):
            # Export overrides train() and eval() with methods that raise or rewrite the graph.
            vars(module).pop("train", None)
            vars(module).pop("eval", None)
        if nodes := _training_nodes(module):
            for node, flag in nodes.items():
                node.update_arg(flag, False)
            _drop_batch_counters(module)
            module.recompile()
    model.eval()


def _drop_batch_counters(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if graph.op(node) == "add" and str(node.args[0]).endswith("num_batches_tracked"):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)


def _refresh_derived_weights(model: Module) -> None:
    """Update weights that `weight_norm` or `prune` compute, so that they do not look like state."""
    for module in model.modules():
        for hook in private.forward_pre_hooks(module).values():
            if type(hook).__module__.startswith("torch.nn.utils."):
                hook(module, ())


def _copy_sharing_weights(model: Module) -> Module:
    shared = {id(weight): weight for weight in model.parameters()}
    return copy.deepcopy(model, shared)
