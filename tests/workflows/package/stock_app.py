"""An app that has only a package's folder: python stock_app.py FOLDER CALLS.pt RESULTS.pt

It calls the program as contract.json says, runs ExecuTorch's check of the .bpte, and calls the
program that export.py builds. Importing etprof or the model's library fails here.
"""

import json
import runpy
import sys
from pathlib import Path

import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

sys.modules["etprof"] = sys.modules["transformers"] = None
folder, calls, results = map(Path, sys.argv[1:])
contract = json.loads((folder / "contract.json").read_text())
(method,) = contract["methods"]


def lay_out(port, inputs):
    tensor = inputs[port["name"]]
    for axis in port["dynamic_axes"]:
        assert axis["min"] <= tensor.shape[axis["axis"]] <= axis["max"]
    dtype = getattr(torch, port["dtype"])
    return torch.empty_permuted(tensor.shape, port["dim_order"], dtype=dtype).copy_(tensor)


def run(pte):
    program = Runtime.get().load_program(pte)
    loaded = program.load_method(method["name"])
    outputs = []
    for inputs in torch.load(calls):
        values = [None] * len(method["inputs"])
        for port in method["inputs"]:
            values[port["position"]] = lay_out(port, inputs)
        outputs.append(loaded.execute(values)[0].clone())
    return outputs


if any(each["source_target"] == "quantized_ops_lib" for each in contract["libraries"]):
    import executorch.kernels.quantized  # noqa: F401

shipped = run(folder / contract["program"])

test = contract["test"]
bundle = portable_lib._load_bundled_program_from_buffer((folder / test["file"]).read_bytes())
for number in range(test["cases"]):
    bundle.verify_result_with_bundled_expected_output(
        test["method"], number, test["rtol"], test["atol"]
    )

sys.argv = ["export.py", str(results.with_suffix(".pte"))]
runpy.run_path(str(folder / contract["export"]["file"]), run_name="__main__")
torch.save({"shipped": shipped, "rebuilt": run(results.with_suffix(".pte"))}, results)
