"""Export every model of the zoo as ONNX stages, check the files, and compare their chain with the model.

python -m benchmarks.onnx_zoo [--gpus 3] [NAME ...]
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import torch

import pipecompile
from tests.support.onnx_chain import check_files, dynamic_axes, largest_error, read_manifest
from tests.support.zoo import ZOO

TOLERANCE = 1e-4


def measure(name, gpus, folder):
    """Returns the cells of a row, and whether the chain is right or does not claim to run."""
    model, inputs = ZOO[name]()
    pipe = pipecompile.compile(model, gpus, example_inputs=inputs, hardware="h100", schedule="1f1b", device="cpu")
    start = time.perf_counter()
    pipe.export_onnx(folder)
    seconds = time.perf_counter() - start
    check_files(folder)
    axes = dynamic_axes(folder)
    cells = [name, f"{seconds:.0f} s", ", ".join(sorted(axes)) or "none"]
    own = sum(len(stage["own_nodes"]) for stage in read_manifest(folder)["stages"])
    if own:
        return [*cells, f"{own} nodes of our domain", "-"], True
    sizes = {"batch": 3} if "batch" in axes else {}
    sizes |= {"seq": 11} if axes - {"batch"} else {}
    errors = [largest_error(folder, model, batch) for batch in (inputs, ZOO[name](**sizes)[1])]
    return [*cells, *(f"{error:.0e}" for error in errors)], all(error <= TOLERANCE for error in errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ZOO))
    parser.add_argument("--gpus", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pipecompile.PipeCompileWarning)

    print("| Model | Export | Dynamic axes | Largest error | At other sizes |\n| --- | --- | --- | --- | --- |")
    failed = []
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                cells, is_right = measure(name, arguments.gpus, Path(folder))
            except pipecompile.PipeCompileError as error:
                cells, is_right = [name, str(error), "-", "-", "-"], False
        print(f"| {' | '.join(cells)} |", flush=True)
        if not is_right:
            failed.append(name)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
