"""Check exported stages, and run them one after another in ONNX Runtime."""

import json

import onnx
import onnxruntime
import torch


def read_manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def check_files(folder):
    for stage in read_manifest(folder)["stages"]:
        onnx.checker.check_model(folder / stage["file"], full_check=True)


def run_chain(folder, inputs):
    """Return every value by name. Only the files say what each stage takes and gives."""
    values = {name: value.detach().numpy() for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for stage in read_manifest(folder)["stages"]:
        session = onnxruntime.InferenceSession(folder / stage["file"], options)
        results = session.run(None, {arg.name: values[arg.name] for arg in session.get_inputs()})
        values.update(zip((output.name for output in session.get_outputs()), results, strict=True))
    return {name: torch.from_numpy(value) for name, value in values.items()}


def largest_error(folder, model, inputs):
    """Among the tensors in the mapping that the model returns in eval mode."""
    found = run_chain(folder, inputs)
    with torch.no_grad():
        expected = {name: value for name, value in model.eval()(**inputs).items() if isinstance(value, torch.Tensor)}
    assert all(found[name].shape == value.shape for name, value in expected.items())
    return torch.stack([(found[name] - value).abs().max() for name, value in expected.items()]).max().item()


def dynamic_axes(folder):
    """The names of the axes of the model's inputs that may have any size."""
    inputs = [value for stage in read_manifest(folder)["stages"] for value in stage["inputs"]]
    shapes = [value["shape"] for value in inputs if value["from_stage"] is None]
    return {axis for shape in shapes for axis in shape if isinstance(axis, str)}
