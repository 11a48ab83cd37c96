"""Type aliases for the public functions' arguments. They are strings, to avoid importing torch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from executorch.exir import ExecutorchProgramManager
    from executorch.exir.backend.partitioner import Partitioner
    from numpy import ndarray
    from torch import Tensor, nn
    from torch.export import ExportedProgram
    from torchao.quantization.pt2e.quantizer import Quantizer

    from etprof.analysis.accuracy.metrics import Metric
    from etprof.formats.files import FilePath
    from etprof.formats.folder import Artifacts
    from etprof.records.recipe import Recipe

FloatModel: TypeAlias = "nn.Module | ExportedProgram | FilePath"
Model: TypeAlias = "nn.Module | ExportedProgram | ExecutorchProgramManager | Artifacts | FilePath"
Reference: TypeAlias = "nn.Module | ExportedProgram | FilePath | None"
Inputs: TypeAlias = "Tensor | ndarray | Sequence[object] | Mapping[str, object] | None"
Keywords: TypeAlias = "Mapping[str, object] | None"
RecipeChoice: TypeAlias = "str | Recipe | Quantizer | None"
Recipes: TypeAlias = "Iterable[str | Recipe | Quantizer] | Mapping[str, str | Recipe | Quantizer]"
BackendChoice: TypeAlias = "str | Partitioner | Sequence[Partitioner] | None"
Batches: TypeAlias = "Iterable[Tensor | Sequence[object] | Mapping[str, object]] | None"
Shapes: TypeAlias = "Sequence[object] | Mapping[str, object] | None"
ClassScores: TypeAlias = "bool | str | Sequence[str] | None"
Metrics: TypeAlias = "Mapping[str, Metric] | Sequence[Metric] | Metric | None"
