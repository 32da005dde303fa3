"""Helpers for the tests of exported programs."""

import io

import torch
from torch import nn

import uopc
from uopc.codegen.toolchain.host import get_host_isa


class FunctionModule(nn.Module):
    """Calls `function` with the module and the arguments. Tensors among `attributes` become buffers."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            if isinstance(value, torch.Tensor):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def export_and_load(program, output_directory, *args, **settings):
    """Export a module with the example `args`, or an `ExportedProgram`, for the host's instruction set."""
    settings = {"instruction_sets": get_host_isa(), **settings}
    return uopc.load(uopc.export(program, output_directory, args or None, **settings))


def save_and_load(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def count_variants(output_directory):
    return (output_directory / "source/program.h").read_text().count("*variant =")
