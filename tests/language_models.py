"""Language models, the two stock ways to export one, and a loop that uses nothing of etprof's."""

import json
import tempfile
import time
from contextlib import chdir
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
import transformers

SMOLLM2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
VOCABULARY, NEW_TOKENS = 2048, 12
PROMPTS = [[5, 17, 300, 41, 9, 1200, 77], [8, 2000, 3]]
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Give me three tips for sleeping better.",
    "Explain what a neural network is to a child.",
]


def with_kl(run, kl):
    """The same run, with this KL divergence at every token."""
    answers = tuple(replace(each, kl=(kl,) * len(each.kl)) for each in run.transcript.answers)
    return type(run)(run.prefill, run.decode, replace(run.transcript, answers=answers))


def tiny(kind, **settings):
    """A random model. Its weights are large enough that the next token depends on the past ones."""
    torch.manual_seed(0)
    shared = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    if kind != "gpt2":
        shared |= {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(kind, **shared | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def pretrained(name, layers=None):
    cut = {"num_hidden_layers": layers} if layers else {}
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", **cut).eval()


@cache
def chats():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    messages = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def greedy(model, prompt, count):
    """What transformers' own `generate` writes."""
    ids = torch.tensor([prompt])
    written = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return tuple(written[0, len(prompt) :].tolist())


def transformers_route(model, folder, max_length=128, quantized=False, dynamic=True, record=True):
    """Writes hf.pte and hf.etrecord. With `quantized` it changes `model` to 8da4w."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
    from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

    if quantized:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach())  # untied
        config = Int8DynamicActivationIntxWeightConfig(
            weight_dtype=torch.int4, weight_granularity=PerGroup(32)
        )
        quantize_(model, config)
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static"
    )
    length, size = torch.export.Dim("length", max=max_length - 1), 3 if dynamic else 1
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}} if dynamic else None
    with torch.no_grad():
        exported = TorchExportableModuleForDecoderOnlyLM(model, 1, max_length).export(
            input_ids=torch.ones(1, size, dtype=torch.long),
            cache_position=torch.arange(size),
            dynamic_shapes=shapes,
        )
        program = to_edge_transform_and_lower(
            exported,
            partitioner=[XnnpackPartitioner()],
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
            generate_etrecord=record,
        ).to_executorch()
    program.save(str(folder / "hf.pte"))
    if record:
        program.get_etrecord().save(folder / "hf.etrecord")
    return folder / "hf.pte", folder / "hf.etrecord"


_LLAMA_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
}


def executorch_route(model, folder, max_length=128, quantized=False):
    """`export_llama` on the weights of a Llama. Writes et.pte and its ETRecord."""
    from executorch.examples.models.llama.export_llama_lib import export_llama
    from executorch.extension.llm.export.config.llm_config import LlmConfig

    weights = {}
    for name, weight in model.state_dict().items():
        for theirs, ours in _LLAMA_NAMES.items():
            name = name.replace(theirs, ours)
        weights[name] = weight.clone()
    given = model.config
    parameters = {
        "dim": given.hidden_size,
        "hidden_dim": given.intermediate_size,
        "n_heads": given.num_attention_heads,
        "n_kv_heads": given.num_key_value_heads,
        "n_layers": given.num_hidden_layers,
        "norm_eps": given.rms_norm_eps,
        "rope_theta": given.rope_parameters["rope_theta"],
        "vocab_size": given.vocab_size,
        "use_hf_rope": True,
    }
    with tempfile.TemporaryDirectory() as scratch, chdir(folder):
        config = LlmConfig()
        config.base.checkpoint, config.base.params = f"{scratch}/w.pth", f"{scratch}/p.json"
        torch.save(weights, config.base.checkpoint)
        Path(config.base.params).write_text(json.dumps(parameters))
        config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
        config.export.max_seq_length = config.export.max_context_length = max_length
        config.export.output_name = "et.pte"
        config.backend.xnnpack.enabled = config.backend.xnnpack.extended_ops = True
        config.debug.generate_etrecord = True
        if quantized:
            config.quantization.qmode, config.quantization.group_size = "8da4w", 32
            config.quantization.embedding_quantize = "8,0"
        export_llama(config)
    return folder / "et.pte", folder / "etrecord.bin"


class PlainLoop:
    """Runs a .pte in this process, on one thread. `every_position` is transformers' convention."""

    def __init__(self, pte, every_position=False):
        import executorch.extension.llm.custom_ops.custom_ops
        import executorch.kernels.quantized  # noqa: F401
        from executorch.extension.pybindings import portable_lib

        portable_lib._unsafe_reset_threadpool(1)
        self._module = portable_lib._load_for_executorch(str(pte))
        self._every_position = every_position

    def logits(self, tokens, start):
        positions = torch.arange(start, start + (len(tokens) if self._every_position else 1))
        (logits,) = self._module.forward((torch.tensor([tokens]), positions))
        return logits.reshape(-1, logits.shape[-1])[-1]

    def tokens_per_s(self, prompt, count):
        """Of greedy decoding after the first token: in the calls alone, and in the whole loop."""
        token = int(self.logits(prompt, 0).argmax())
        start, in_calls = time.perf_counter(), 0
        for position in range(len(prompt), len(prompt) + count - 1):
            inputs = torch.tensor([[token]]), torch.tensor([position])
            called = time.perf_counter()
            (logits,) = self._module.forward(inputs)
            in_calls += time.perf_counter() - called
            token = int(logits.numpy().argmax())
        return (count - 1) / in_calls, (count - 1) / (time.perf_counter() - start)

    @torch.no_grad()
    def quality(self, model, prompts, count):
        """The float side is one pass with no cache, and the sums are torch's."""
        expected, actual, targets = [], [], []
        for prompt in map(list, prompts):
            answer = list(greedy(model, prompt, count))
            expected += model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
            actual.append(self.logits(prompt, 0))
            for position, token in enumerate(answer[:-1], len(prompt)):
                actual.append(self.logits([token], position))
            targets += answer
        p, q = (torch.stack(each).double().log_softmax(1) for each in (expected, actual))
        functional, targets = torch.nn.functional, torch.tensor(targets)
        return {
            "kl": functional.kl_div(q, p, log_target=True, reduction="batchmean").item(),
            "top1_agreement": (q.argmax(1) == targets).double().mean().item(),
            "perplexity": functional.nll_loss(q, targets).exp().item(),
            "float_perplexity": functional.nll_loss(p, targets).exp().item(),
        }
