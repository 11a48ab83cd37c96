"""A .pte with separate `prefill` and `decode` methods."""

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.passes import MemoryPlanningPass

import etprof

VOCABULARY = 32


class Summer(torch.nn.Module):
    """Writes the sum of all tokens so far, plus `extra`. Position 0 does not clear that sum."""

    def __init__(self, head, extra):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1, 1, 32, 1))
        self.add_module(head, torch.nn.Embedding.from_pretrained(torch.eye(VOCABULARY)))
        self.head, self.extra = head, extra

    def forward(self, tokens, input_pos):
        self.cache.add_(tokens.sum() + 0 * input_pos)
        total = (self.cache[0, :, 0].long() + self.extra) % VOCABULARY
        return self.get_submodule(self.head)(total)


def write_program(folder, first="prefill", shared=True, dynamic=True):
    shapes = ({1: torch.export.Dim("tokens", max=4)}, None) if dynamic else None
    start = torch.tensor([0])
    methods = {
        first: torch.export.export(
            Summer("reader", 0), (torch.tensor([[1, 2, 3]]), start), dynamic_shapes=shapes
        ),
        "decode": torch.export.export(Summer("writer", 1), (torch.tensor([[1]]), start)),
    }
    planning = MemoryPlanningPass(share_mutable_buffers=shared)
    edge = to_edge(methods, constant_methods={"get_max_context_len": 32}, generate_etrecord=True)
    program = edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planning))
    program.save(str(folder / "model.pte"))
    program.get_etrecord().save(folder / "model.etrecord")
    return folder / "model.pte", folder / "model.etrecord"


def answer(prompt, count):
    tokens = [sum(prompt) % VOCABULARY]
    while len(tokens) < count:
        tokens.append((sum(prompt) + sum(tokens) + 1) % VOCABULARY)
    return tuple(tokens)


@pytest.mark.parametrize("first", ["prefill", "forward"])
def test_each_phase_calls_its_own_method_and_each_prompt_starts_clean(first, tmp_path):
    pte, etrecord = write_program(tmp_path, first)
    prompts = [[1, 2, 3, 4, 5, 6], [7, 2]]  # the first takes two steps
    run = etprof.profile_generation(pte, prompts, etrecord=etrecord, new_tokens=5, runs=3)
    assert list(run.text["et_ids"]) == [answer(prompt, 5) for prompt in prompts]
    run.save(tmp_path / "run.json")
    run = etprof.load(tmp_path / "run.json")
    for phase, method, head in ((run.prefill, first, "reader"), (run.decode, "decode", "writer")):
        assert phase.program.methods[0].name == method
        assert set(phase.layers["module"]) & {"reader", "writer"} == {head}
        assert phase.summary["attributed_pct"] >= 98


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"shared": False}, "each have a KV cache of their own"),
        ({"dynamic": False}, "prefill takes exactly 3 tokens"),
    ],
)
def test_a_program_that_could_not_write_its_text_is_refused(arguments, cause, tmp_path):
    pte, _ = write_program(tmp_path, **arguments)
    with pytest.raises(etprof.EtprofError, match=cause):
        etprof.profile_generation(pte, [1, 2, 3])
