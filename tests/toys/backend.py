"""A whole backend in one file. Its delegate takes every operator, and lists their debug handles."""

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult

from etprof.lowering.backends.backend import Backend


class ToyBackend(BackendDetails):
    @staticmethod
    def preprocess(program, compile_specs):
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        return PreprocessResult(" ".join(str(node.meta["debug_handle"]) for node in calls).encode())


class ToyPartitioner(Partitioner):
    def partition(self, program):
        for node in program.graph.nodes:
            if node.op == "call_function":
                node.meta["delegation_tag"] = "toy"
        return PartitionResult(program, {"toy": DelegationSpec("ToyBackend", [])})


class Toy(Backend):
    def partitioners(self):
        return [ToyPartitioner()]


def backend(recipe):
    return Toy()
