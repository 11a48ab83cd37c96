"""What etprof patches in Arm's Ethos-U backend."""

_ARM = "executorch.backends.arm"

# Gives the reason why a node was not delegated.
REFUSE_NODE = "executorch.exir.backend.utils:WhyNoPartitionReporter.report_reject"
# Shows which node each tensor of the TOSA graph comes from.
SERIALIZE_OPERATOR = f"{_ARM}.operators.node_visitor:NodeVisitor._serialize_operator"

# Vela can exit or crash, so etprof runs it in a process of its own.
COMPILE_PARTITION = f"{_ARM}.ethosu.backend:vela_compile"
COMPILE_TRIAL = f"{_ARM}._passes.decompose_permute_for_u55_pass:vela_compile"
RUN_VELA = f"{_ARM}.arm_vela:vela.main"
