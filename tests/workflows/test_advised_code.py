"""Every line of code that a finding, a note or an error advises is run.

The lines are read from the package's own strings, so a new one is run without being listed. If it
needs a setting of its own, add that to `SETTINGS`; if it has a blank, add a value to `BLANKS`.
"""

import ast
import inspect
import pkgutil
import re
from collections import defaultdict

import advised_code
import pytest
import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from models import Lambda, batches, concatenated, randn, spiked
from torch import nn
from torchao import quantization

import etprof
from etprof import magic

SENTENCES = list(advised_code.sentences())
# What looks like advice and is not, or cannot run in this suite, with the reason.
NOT_RUN = {
    "pad=0.2": "a style of matplotlib's",
    "_(default|tensor|scalar|dim|int|vec)": "a regular expression",
    "_(ms|bytes|pct|db|hz)": "a regular expression",
    "torch.export.export(strict=True)": "says what etprof did",
    "compare(torch_compile=True)": "compiles for minutes, so only the thorough tests run it",
    "share_memory_arenas=true`,": "an argument of the C++ runtime's Module",
    "lm_head=int8-dynamic;": "the value of a flag, and no Python",
    "profile_level=2": "needs Qualcomm's SDK",
    **dict.fromkeys(
        ["et_ms=20", "kl=0.1", "top1_agreement=0.9", "top1_agreement=0.99"],
        "the value of a flag, and no Python",
    ),
    **dict.fromkeys(
        [
            "recipe=run.recipes | {BLANK: 'fp32'}",
            "recipe=run.recipes | {BLANK: BLANK}",
            "etprof.profile_pipeline(model, BLANK, parts=BLANK)",
            "call=lambda model, *args: BLANK",
        ],
        "test_pipeline_result.py runs it, with real values",
    ),
}
LINES = sorted({code for _, text in SENTENCES for code in advised_code.snippets(text)} - {*NOT_RUN})

# What a user would put for `...`, or etprof for a field of an f-string, by the name before it.
BLANKS = {
    "InitializedMutableBufferPass": "['state']",
    "atol": "1e-3",
    "backend": "'portable'",
    "etprof.Recipe": "'int8'",
    "dynamic": "'head'",
    "keep_float": "'head'",
    "keep_portable": "'head'",
    "max": "8",
    "min": "2",
    "model.get_submodule": "'head'",
    "options": "{'channels_last': False}",
    "passes": "ExportPass()",
    "profile.reproducer": "profile.layers['layer'][0]",
    "pte": "profile.artifacts.pte",
    "recipe": "etprof.Recipe('int8-dynamic')",
    "recipes": "'int8'",
    "rewrites": "'plain-attention'",
    "rtol": "1e-3",
    "threads": "1",
    "to_edge_transform_and_lower": "exported",
    "transformers.AutoModelForCausalLM.from_pretrained": "saved_language_model()",
}
# The statement that a line goes into, by how the line starts. Without an entry, a call runs as it
# is, and a keyword goes to `etprof.profile` or to `etprof.Recipe`.
SETTINGS = {
    "Comparison(": "etprof.{}",
    "Dim(": "etprof.profile(model, args, dynamic_shapes=({{0: torch.export.{}}},))",
    "Int8Dynamic": "quantization.quantize_(model, quantization.{}); etprof.profile(model, args)",
    "MemoryPlanningPass(": "exir.passes.{}",
    "at_least=": "etprof.optimize(model, args, calibration=data, class_scores=True, {})",
    "at_most={'kl'": "etprof.optimize_generation(language_model(), prompts, new_tokens=2, {})",
    "atol=": "etprof.tolerances(profile, {}, rtol=0)",
    "channels_last=": "etprof.profile(model, args, recipe=etprof.Recipe(options=dict({})))",
    "etprof.profile(model, token_ids": "model = language_model(); {}",
    "etprof.profile_generation(": "model = language_model(); {}",
    "fold=": "profile.plot.latency({})",
    "inputs=[(x, mask)]": "mask = x; etprof.profile_pipeline(Lambda(lambda m, x, y: x * y), {})",
    "inputs=[x]": "etprof.profile_pipeline(model, {})",
    "keepdim=": "etprof.profile(Lambda(lambda m, x: x.mean(-1, {})), args)",
    "kwargs=": "etprof.profile(language_model(), token_ids, {})",
    "minimize=": "etprof.optimize(model, args, {})",
    "model(x, mask": "magic.parse('{}', dict(model=model, x=x, m=x))",
    "options={'deployment_target'": (
        "needs('coremltools'); "
        "etprof.profile(model, args, recipe=etprof.Recipe('fp16', 'coreml', {}))"
    ),
    "partitioner=": "to_edge_transform_and_lower(exported, {})",
    "profile(": "etprof.{}",
    "recipes=": "etprof.compare(model, args, {})",
    "rtol=": "etprof.tolerances(profile, atol=0, {})",
    "self.": "etprof.profile(Lambda(lambda self, value: {} + value, state=x.clone()), args)",
    "time_unit=": "etprof.inspect(profile.artifacts.etdump, {})",
    "top=": "profile.plot.latency({})",
    "to_executorch(": "exir.to_edge(exported).{}",
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.head(self.body(x).relu())


def language_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config).eval()


def names_for(model, x, folder):
    """The names that advice uses, as a user would have them."""

    def saved_language_model():
        language_model().save_pretrained(folder)
        return folder

    return globals() | {
        "model": model,
        "x": x,
        "args": (x,),
        "kwargs": {},
        "data": batches(x),
        "folder": folder,
        "name": "batch",
        "prompts": [[1, 2, 3]],
        "token_ids": torch.tensor([[1, 2, 3]]),
        "magic": magic,
        "needs": pytest.importorskip,
        "saved_language_model": saved_language_model,
        "transformers": pytest.importorskip("transformers"),
        **{
            each.__name__: each
            for each in (
                exir.ExecutorchBackendConfig,
                ExportPass,
                InitializedMutableBufferPass,
                XnnpackPartitioner,
            )
        },
        "quantization": quantization,
        "to_edge_transform_and_lower": exir.to_edge_transform_and_lower,
    }


def filled_in(code):
    """The line with a value in each blank."""

    def fill(node, before):
        is_ellipsis = isinstance(node, ast.Constant) and node.value is Ellipsis
        if is_ellipsis or getattr(node, "id", "") == advised_code.BLANK:
            assert before in BLANKS, f"add a value for {before!r} to BLANKS, for {code}"
            return ast.parse(BLANKS[before], mode="eval").body
        if isinstance(node, ast.Call):
            node.args = [fill(each, ast.unparse(node.func)) for each in node.args]
            for keyword in node.keywords:
                keyword.value = fill(keyword.value, keyword.arg)
        elif isinstance(node, ast.List | ast.Tuple):
            node.elts = [fill(each, before) for each in node.elts]
        elif isinstance(node, ast.Dict):
            node.values = [fill(value, key.value) for key, value in zip(node.keys, node.values)]
        return node

    return ast.unparse(fill(advised_code.parse(code), "")).removeprefix("call(")[:-1]


def statement_for(code):
    line = filled_in(code)
    for start, setting in SETTINGS.items():
        if line.startswith(start):
            return setting.format(line)
    keywords = advised_code.parse(line).keywords
    if not keywords:
        return line
    if keywords[0].arg in inspect.signature(etprof.profile).parameters:
        return f"etprof.profile(model, args, {line})"
    is_of_recipe = keywords[0].arg in inspect.signature(etprof.Recipe).parameters
    assert is_of_recipe, f"add the statement that {code} goes into to SETTINGS"
    return f"etprof.profile(model, args, recipe=etprof.Recipe('int8', {line}))"


def test_each_advised_line_has_a_statement_that_runs_it():
    assert "etprof.tune(model, args, calibration=data)" in LINES
    for code in LINES:
        compile(statement_for(code), code, "exec")


def test_each_name_and_argument_that_advice_mentions_exists():
    public = [getattr(etprof, name) for name in etprof.__all__]
    methods = [each for kind in public if inspect.isclass(kind) for each in vars(kind).values()]
    functions = [*public, *filter(inspect.isfunction, methods), torch.export.Dim]
    arguments = {name for each in functions for name in inspect.signature(each).parameters}
    missing = defaultdict(list)
    for file, text in SENTENCES:
        if " " not in text:
            continue
        for argument in re.findall(r"(?<![\w./$-])([a-z_]+)=(?=[\s,.;:]|$)", text):
            if argument not in arguments:
                missing[file].append(argument)
        for name in re.findall(r"(?<![\w./-])(?:etprof|torch|nn)(?:\.\w+)+", text):
            if name in ("etprof.BLANK", "etprof.lock"):  # any function; a file on a device
                continue
            try:
                pkgutil.resolve_name(re.sub(r"^nn", "torch.nn", name))
            except (AttributeError, ImportError):
                missing[file].append(name)
    assert not missing


@pytest.fixture(scope="module")
def plain_profile():
    return etprof.profile(Net().eval(), randn(2, 4, 32), runs=3)


@pytest.mark.slow
@pytest.mark.parametrize("code", LINES)
def test_a_line_that_the_package_can_advise_runs(code, plain_profile, tmp_path):
    model, x = Net().eval(), randn(2, 4, 32)
    names = names_for(model, x, tmp_path)
    names |= dict.fromkeys(["profile", "a", "b"], plain_profile)
    names["exported"] = torch.export.export(model, (x,))
    exec(statement_for(code), names)


def upsampling():
    layers = nn.Conv2d(4, 16, 1), nn.Upsample(scale_factor=4), nn.Conv2d(16, 1, 1)
    return nn.Sequential(*layers).eval(), randn(1, 4, 32, 32)


def overflowing():
    model = nn.Sequential(Lambda(lambda m, x: x * 1e6), Lambda(lambda m, x: x / 1e6))
    return model.eval(), randn(64)


def deep_linears():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8))).eval(), randn(8, 64)


def masked():
    mask = torch.full((8, 8), -1e9).triu(1)
    model = Lambda(
        lambda m, x: (m.score(x) + m.mask).softmax(-1), score=nn.Linear(64, 8), mask=mask
    )
    return model, randn(1, 8, 64)


# A model and a recipe for which etprof has advice with real values in it.
PROVOKED = {
    "outlier-range": (lambda: spiked(2), "int8"),
    "shared-observer": (lambda: concatenated(300), "int8"),
    "quantized-mask": (masked, "int8"),
    "low-accuracy": (deep_linears, "8da4w"),
    "non-finite": (overflowing, "fp16"),
    "left-in-float": (lambda: (nn.Linear(20, 32).eval(), randn(2, 20)), "8da4w"),
    "fallback": (upsampling, "fp32"),
}


@pytest.mark.slow
@pytest.mark.parametrize("code", PROVOKED)
def test_the_lines_in_real_findings_run_on_their_own_model(code, tmp_path):
    make, recipe = PROVOKED[code]
    model, x = make()
    names = names_for(model, x, tmp_path)
    profile = etprof.profile(model, x, recipe=recipe, calibration=names["data"], runs=3)
    by_code = profile.findings.groupby("code")["fix"].agg(" ".join)
    assert advised_code.snippets(by_code[code])
    for line in dict.fromkeys(advised_code.snippets(" ".join(by_code))):
        exec(statement_for(line), names | {"profile": profile})
