"""What ExecuTorch really emits for models whose programs are easy to misread."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from models import Lambda
from torch import nn

from etprof.delegates import programs


def emitted(folder, forward, delegated=False, **options):
    model = Lambda(forward, linear=nn.Linear(8, 8)).eval()
    model.register_buffer("cache", torch.zeros(4, 8))
    model.register_buffer("row", torch.arange(4))
    with torch.no_grad():
        edge = to_edge_transform_and_lower(
            torch.export.export(model, (torch.ones(4, 8),)),
            partitioner=[XnnpackPartitioner()] if delegated else [],
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
    (folder / "a.pte").write_bytes(edge.to_executorch(ExecutorchBackendConfig(**options)).buffer)
    return programs.read(folder / "a.pte").methods[0]


def lives(method):
    return [(tensor.role, tensor.first, tensor.last) for tensor in method.tensors]


def test_a_complex_tensor_has_its_size(tmp_path):
    method = emitted(tmp_path, lambda m, x: torch.view_as_real(torch.fft.rfft(x)))
    assert ("complex64", 4 * 5 * 8) in [
        (tensor.value.dtype, tensor.bytes) for tensor in method.tensors
    ]


def test_a_view_without_an_instruction_is_the_tensor_under_it(tmp_path):
    def forward(m, x):
        early = x.sin().view(32)
        return torch.atan2(x.cos().view(32), early)

    method = emitted(tmp_path, forward)
    assert [each.writes for each in method.instructions] == [(1,), (1,), (2,)]
    assert method.instructions[2].reads == ((1, 1), (0, 1))
    assert lives(method) == [
        ("input", 0, 1),
        ("activation", 0, 2),
        ("activation", 1, 2),
        ("output", 2, 2),
    ]


def test_results_in_a_dead_tensors_place_are_not_views(tmp_path):
    method = emitted(tmp_path, lambda m, x: x.sin().cos().tan().unsqueeze(2).max(2)[:])
    assert len(method.instructions[-1].writes) == 2


def test_a_delegate_that_reads_a_buffer_is_not_its_writer(tmp_path):
    method = emitted(tmp_path, lambda m, x: m.cache.add_(m.linear(x)).sigmoid(), delegated=True)
    delegate, write_back = method.instructions
    assert len(delegate.writes) == 2 and len(write_back.reads) == 1


def test_a_buffer_changed_in_place_lives_throughout(tmp_path):
    method = emitted(
        tmp_path,
        lambda m, x: m.cache.index_put_((m.row,), x).cumsum(0).cumsum(1),
        run_reinplace_pass=True,
    )
    assert ("state", 0, len(method.instructions) - 1) in lives(method)


def test_a_kernels_scratch_lives_for_that_kernel_alone(samples):
    method = programs.read(samples / "keyword-spotting-cortex-m.pte").methods[0]
    assert {("activation", step, step) for step in range(3, 11)} <= set(lives(method))
    assert "state" not in {tensor.role for tensor in method.tensors}
