"""What etprof patches in the XNNPACK backend."""

# Gives the reason why a node was not delegated.
REFUSE_NODE = "executorch.exir.backend.utils:WhyNoPartition.__call__"
