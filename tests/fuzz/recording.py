"""Records an aten graph from one eager run, which avoids the cost of fake tensors and has eager's real strides."""

import operator

import torch
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.graph, self.nodes = torch.fx.Graph(), {}

    def register_value(self, node, value):
        node.meta["val"] = value
        if isinstance(value, torch.Tensor):
            self.nodes[id(value)] = node
        elif isinstance(value, list | tuple):
            for index, part in enumerate(value):
                self.register_value(self.graph.call_function(operator.getitem, (node, index)), part)

    def map_to_nodes(self, values):
        return map_aggregate(values, lambda value: self.nodes[id(value)] if isinstance(value, torch.Tensor) else value)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.register_value(self.graph.call_function(function, *self.map_to_nodes((args, kwargs or {}))), result)
        return result


def record_graph(function, inputs):
    recorder = _Recorder()
    for index, tensor in enumerate(inputs):
        recorder.register_value(recorder.graph.placeholder(f"input{index}"), tensor)
    with recorder:
        outputs = torch.func.functionalize(function)(*inputs)
    recorder.graph.output(recorder.map_to_nodes(outputs))
    module = torch.fx.GraphModule({}, recorder.graph)
    module.graph.eliminate_dead_code()
    return module
