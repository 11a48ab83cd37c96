"""Writes the operator list from which ExecuTorch makes a selective build."""

from pathlib import Path

from etprof.errors import stage


def write(pte: Path, path: Path) -> None:
    with stage("Listing the operators", ""):
        import yaml
        from executorch.codegen.tools.gen_oplist import gen_oplist

        gen_oplist(path, model_file_path=str(pte))
        # ExecuTorch records the program's whole path, and lists the dtypes in a random order.
        listed = yaml.safe_load(path.read_bytes())
        for operator in listed["operators"].values():
            operator["debug_info"] = [pte.name]
        for kernel_keys in listed["et_kernel_metadata"].values():
            kernel_keys.sort()
        path.write_text(yaml.safe_dump(listed), "utf-8")
