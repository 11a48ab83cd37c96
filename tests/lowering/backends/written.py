"""Dumps with the events that each delegate's runtime logs. None is from a device.

Programs are read with ExecuTorch's and Apple's own tools, and an operator's time follows from the
size of its weight. So which layer is the slowest does not depend on anything of etprof's.
"""

import json
import math
import random
import tempfile
from pathlib import Path

RUN_STARTS = 5_000_000_000
OTHER_CLOCK = 77_000_000_000_000
SMALL, COPY, IDLE, LOGGING, OPERATOR = 20_000, 150_000, 400_000, 30_000, 50_000  # nanoseconds
NS_PER_WEIGHT, NS_PER_CAST_ELEMENT = 50, 1000


def write(path, runs):
    """Each run is a list of (instruction, name, start, end). A delegate's names are in a set."""
    from executorch.devtools.etdump import schema_flatcc as flatcc
    from executorch.devtools.etdump.serialize import serialize_to_etdump_flatcc

    def event(instruction, name, start, end):
        own, logged = (None, *name) if isinstance(name, set) else (name, None)
        profile = flatcc.ProfileEvent(own, 0, instruction, -1, logged, None, start, end)
        return flatcc.Event(profile, None, None)

    blocks = [flatcc.RunData("Execute", -1, [], [event(*each) for each in run]) for run in runs]
    body = serialize_to_etdump_flatcc(flatcc.ETDumpFlatCC(0, blocks))
    path.write_bytes(len(body).to_bytes(4, "little") + body)
    return path


def steps_of(pte):
    """Each instruction: a delegate's blob, or an operator's name."""
    from executorch.exir._serialize._program import deserialize_pte_binary

    program = deserialize_pte_binary(Path(pte).read_bytes()).program
    plan, steps = program.execution_plan[0], []
    for instruction in plan.chains[0].instructions:
        call = instruction.instr_args
        if hasattr(call, "delegate_index"):
            place = plan.delegates[call.delegate_index].processed.index
            steps.append(program.backend_delegate_data[place].data)
        else:
            operator = plan.operators[call.op_index]
            steps.append(f"{operator.name.partition('::')[2]}.{operator.overload}")
    return steps


def run_of(steps, inside):
    """`inside(step, start)` gives a delegate's events, as (name, start, end), and their end."""
    events, now = [], RUN_STARTS
    for index, step in enumerate(steps):
        if isinstance(step, str):
            events.append((index, f"native_call_{step}", now, now + OPERATOR))
            events.append((index, "OPERATOR_CALL", now, now + OPERATOR))
            now += OPERATOR
        else:
            logged, end = inside(step, now)
            events += [(index, {name}, *span) for name, *span in logged]
            events.append((index, "DELEGATE_CALL", now, end))
            now = end
    return [*events, (-1, "Method::execute", RUN_STARTS, now)]


def run_ms(run):
    return (run[-1][3] - run[-1][2]) / 1e6


def blit_of(operator, values):
    """As ToCopy.cpp: a cast between float types is a blit. Its time follows from its size here."""
    if not operator.endswith(("._to_copy.default", "._to_dim_order_copy.default")):
        return None
    floats = {"FLOAT32": "Float", "FLOAT16": "Half"}
    source, target = (floats.get(each.datatype.name) for each in (values[0], values[-1]))
    if not (source and target):
        return None
    return f"Blit_{source}_to_{target}", NS_PER_CAST_ELEMENT * math.prod(values[0].dims)


class VulkanRuntime:
    """As VulkanBackend.cpp, DispatchNode.cpp and BlitNode.cpp.

    The current operator outlives its graph.
    """

    def __init__(self, node_ids=True, gpu_speed=1):
        self.node_ids, self.gpu_speed = node_ids, gpu_speed
        self.operator, self.count = "", 0

    def name(self, kernel):
        operator = f'"operator": {{{self.operator}}}, ' if self.operator else ""
        return f'{operator}"kernel_name": "{kernel}", "operator_id": {self.count}'

    def load(self, blob):
        """Each shader's name and nanoseconds."""
        from executorch.backends.vulkan.serialization import vulkan_graph_serialize as serialize

        graph = serialize.flatbuffer_to_vk_graph(serialize.extract_vk_flatbuffer(blob))
        shaders = [(self.name("nchw_to_image_texture3d_float"), SMALL) for _ in graph.input_ids]
        for call in graph.chain:
            node = f', "delegate_node_id": {call.node_id}' if self.node_ids else ""
            self.operator = f'"name": "{call.name}", "args": [{{"value": -inf}}]{node}'
            self.count += 1
            values = [graph.values[each].value for each in call.args]
            weights = [math.prod(v.dims) for v in values if getattr(v, "constant_id", -1) >= 0]
            if blit := blit_of(call.name, values):
                shaders.append(blit)
            elif "prepack" not in call.name:
                time = NS_PER_WEIGHT * max(weights) if weights else SMALL
                shaders.append((self.name(f"{call.name.split('.')[1]}_float"), time))
        for _ in graph.output_ids:
            self.count += 1
            shaders.append((self.name("image_to_nchw_texture3d_float"), SMALL))
        return shaders

    def execute(self, shaders, start):
        computing = start + COPY
        computed = computing + sum(time for _, time in shaders) + IDLE
        events = [
            ("ETVK_COPY_INPUTS", start, computing),
            ("ETVK_COMPUTE_GRAPH_EXECUTE", computing, computed),
        ]
        now = OTHER_CLOCK
        for number, (name, time) in enumerate(shaders):
            end = now + int(time * self.gpu_speed)
            events.append((f'{{{name}, "dispatch_id": {number}}}', now, end))
            now = end
        end = computed + LOGGING + COPY
        return [*events, ("ETVK_COPY_OUTPUTS", end - COPY, end), ("ETVK_EXECUTE", start, end)], end


def vulkan_run(pte, **settings):
    runtime = VulkanRuntime(**settings)
    steps = [each if isinstance(each, str) else runtime.load(each) for each in steps_of(pte)]
    return run_of(steps, runtime.execute)


def coreml_costs(blob):
    """Each operation's debug symbol and its cost."""
    import coremltools
    from executorch.backends.apple.coreml import executorchcoreml

    with tempfile.TemporaryDirectory() as folder:
        executorchcoreml.unflatten_directory_contents(blob, folder)
        spec = coremltools.utils.load_spec(str(next(Path(folder).rglob("model.mlmodel"))))
        info = json.loads(next(Path(folder).rglob("debug_info.json")).read_text())
    paths = info["debugSymbolToOperationPath"]
    symbols = {path[-1]["Output"]: symbol for symbol, path in paths.items()}
    (block,) = spec.mlProgram.functions["main"].block_specializations.values()
    sizes, costs = {}, []
    for operation in block.operations:
        output = operation.outputs[0]
        sizes[output.name] = math.prod(d.constant.size for d in output.type.tensorType.dimensions)
        if not operation.type.startswith("const"):
            cost = SMALL
            if "weight" in operation.inputs:
                cost = NS_PER_WEIGHT * sizes[operation.inputs["weight"].arguments[0].name]
            costs.append((symbols.get(output.name, f"{output.name}:{operation.type}"), cost))
    return costs


def coreml_prediction(costs, start, seed=0):
    """As ETCoreMLModelProfiler.mm: laid end to end, and logged in a dictionary's order."""
    events, now = [], OTHER_CLOCK
    for symbol, cost in costs:
        events.append((symbol, now, now + cost))
        now += cost
    random.Random(seed).shuffle(events)
    return events, start + now - OTHER_CLOCK + IDLE


def coreml_runs(pte, runs=3):
    steps = [each if isinstance(each, str) else coreml_costs(each) for each in steps_of(pte)]
    return [
        run_of(steps, lambda costs, start, seed=seed: coreml_prediction(costs, start, seed))
        for seed in range(runs)
    ]
