"""Small ONNX policies, written in ONNX's text format."""

import numpy as np
import onnx
import onnxruntime

TYPES = {"float32": "float", "float64": "double"}


def port(name, space):
    dtype = TYPES.get(space.dtype.name, space.dtype.name)
    return f'{dtype}[{", ".join(["N", *map(str, space.shape)])}] "{name}"'


def write(inputs, outputs, body, path="policy.onnx", opset=17):
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    onnx.save(onnx.parser.parse_model(f"{header} policy ({inputs}) => ({outputs}) {{ {body} }}"), path)


def echo(key, space, **options):
    """Its action is what it sees."""
    write(port(key, space), port("action", space), f'action = Identity("{key}")', **options)


class Robot:
    """ONNX Runtime alone."""

    def __init__(self, path="robot.onnx"):
        onnx.checker.check_model(path, full_check=True)
        self.session = onnxruntime.InferenceSession(path)
        self.inputs = [each.name for each in self.session.get_inputs()]
        self.outputs = [each.name for each in self.session.get_outputs()]
        self.state = None

    def __call__(self, sample):
        if self.state is None:
            rows = len(next(iter(sample.values())))
            self.state = {
                each.name: np.zeros((rows, *each.shape[1:]), each.type[7:-1].replace("float", "float32"))
                for each in self.session.get_inputs()
                if each.name.startswith("state.")
            }
        feed = {name: (sample | self.state)[name] for name in self.inputs}
        results = dict(zip(self.outputs, self.session.run(None, feed), strict=True))
        self.state = {name: results[f"next_{name}"] for name in self.state}
        return results["action"]
