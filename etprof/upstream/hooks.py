"""The functions that etprof patches for every backend, as paths for `patching.wrap`.

These patches make results correct or complete, so unlike shortcuts they cannot be turned off.
"""

# A node that a pass creates must be traced back to the layer whose node it replaces.
REPLACE_NODE = "torch.fx:Node.replace_all_uses_with"
RUN_EDGE_PASSES = "executorch.exir:EdgeProgramManager.transform"

# PT2E quantization must not fold a tensor that the model writes to, or drop the write.
_FOLDER = "torchao.quantization.pt2e.constant_fold:ConstantFolder"
FIND_MUTABLE_BUFFERS = f"{_FOLDER}._find_mutable_buffers"
FOLD_NODE = f"{_FOLDER}.run_node"
IS_IMPURE = "torch.fx:Node.is_impure"

# Shows which line of the model made a dynamic size constant, for an export error's message.
FIX_SIZE = "torch.fx.experimental.symbolic_shapes:ShapeEnv._set_replacement"
