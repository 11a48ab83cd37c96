"""What etprof patches in the Core ML backend."""

from operator import attrgetter

# Used to keep a layer out of the delegate, and to learn why a node was refused.
IS_SUPPORTED = (
    "executorch.backends.apple.coreml.partition.coreml_partitioner:"
    "_OperatorsSupportedForCoreMLBackend.is_node_supported"
)

# False while the partitioner is only choosing which operators not to decompose.
is_partitioning = attrgetter("_log")
