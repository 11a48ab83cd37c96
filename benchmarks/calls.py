"""The time of every public call and command, on a small and a large model, for docs/performance.md.

Usage: calls.py [small|large ...]. The calls share a process that has profiled once already. Each
command is a new process, so its time includes the imports.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchvision
import transformers

import etprof

PROMPTS = ["The history of the city begins", "To make a good soup, first"]
LANGUAGE_MODELS = {"small": "distilbert/distilgpt2", "large": "openai-community/gpt2"}


def small():
    torch.manual_seed(0)
    return torchvision.models.squeezenet1_1().eval(), torch.randn(1, 3, 224, 224)


def large():
    torch.manual_seed(0)
    model = transformers.AutoModel.from_pretrained("FacebookAI/roberta-base")
    return model, torch.randint(3, 50_000, (1, 64))


class Application(torch.nn.Module):
    """It does not export whole, since it branches on a value."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        result = self.model(x)[0]
        return result if result.sum() > 0 else -result


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "etprof", *map(str, arguments)], capture_output=True
    )
    # A check that is too noisy to judge exits with 2, and prints its verdict.
    assert done.returncode == 0 or done.stdout, done.stderr.decode()


def measure(size, folder):
    """Return the seconds of each call, by its name."""
    seconds = {}

    def timed(name, function, *args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[name] = time.perf_counter() - start
        print(f"{size}: {name} took {seconds[name]:.2f} s", file=sys.stderr)
        return result

    model, x = {"small": small, "large": large}[size]()
    recipes = ["fp32", "int8" if size == "small" else "int8-dynamic"]
    profile = timed("`profile`", etprof.profile, model, x, out=folder)
    timed("`compare` of fp32 and int8", etprof.compare, model, x, recipes=recipes)
    timed("`optimize`", etprof.optimize, model, x)
    timed("`profile_pipeline`", etprof.profile_pipeline, Application(model), [x], parts=["model"])
    language_model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODELS[size])
    timed("`profile_generation`", etprof.profile_generation, language_model, PROMPTS)

    files, saved = profile.artifacts, folder / "saved" / "first.json"
    saved.parent.mkdir()
    timed("`package`", profile.package, folder / "package")
    timed("`inspect`", lambda: etprof.inspect(files.etdump, files.etrecord, files.pte).layers)
    timed("`save`", profile.save, saved)
    for number in range(9):
        profile.save(saved.with_name(f"{number}.json"))
    timed("`load`", lambda: etprof.load(saved).layers)
    timed("`check`", etprof.check, saved, saved, max_slowdown=10, max_sqnr_drop=1)
    timed("`history` of 10 profiles", lambda: etprof.history(saved.parent).table)
    timed("`explore`", etprof.load(saved).explore)
    timed("`to_html`", etprof.load(saved).to_html, folder / "report.html")

    source = f"{__file__}:{size}"
    timed("`etprof profile`", command, "profile", source)
    timed("`etprof compare`", command, "compare", source, "--recipes", *recipes)
    timed("`etprof optimize`", command, "optimize", source)
    timed("`etprof generate`", command, "generate", LANGUAGE_MODELS[size], *PROMPTS)
    timed("`etprof package`", command, "package", saved, folder / "from-shell")
    timed("`etprof inspect`", command, "inspect", files.etdump, files.etrecord, files.pte)
    timed("`etprof report`", command, "report", saved, "-o", folder / "from-shell.html")
    timed("`etprof check`", command, "check", saved, "--baseline", saved, "--max-slowdown", 10)
    timed("`etprof doctor`", command, "doctor")
    return seconds


def main():
    sizes = sys.argv[1:] or ["small", "large"]
    etprof.profile(torch.nn.Linear(4, 4), torch.randn(1, 4), recipe="int8")
    columns = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(measure(size, Path(folder)))
    print(f"\n| Seconds | {' | '.join(sizes)} |\n|---|{'--:|' * len(sizes)}")
    for name in columns[0]:
        cells = (f"{each[name]:.{2 if each[name] < 1 else 1}f}" for each in columns)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
