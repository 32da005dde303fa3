"""Random training programs, as text: parts that may be compiled, and eager steps around them.

Every tensor is a small square matrix, so that any operator accepts any value. Programs of one family share their
parts, so each graph is compiled once and then has many callers, as in a model.
"""

import functools
import random
from dataclasses import dataclass

FAMILY_SIZE = 50  # Programs that share their parts.
PART_COUNT = 4
SIZE = 6

# Factors pass through `tanh`, because a sine of a large value would magnify its rounding.
VALUES = [
    *(
        "{0} * {1}.tanh()",
        "{0} + {1}",
        "{0} - {1} * 0.5",
        "{0} @ {1}.tanh() * 0.3",
        "F.linear({0}.tanh(), {1}, {1}[0]) * 0.3",
    ),
    *("{0}.tanh()", "{0}.sigmoid()", "({0} * 0.2).tanh().exp()", "F.gelu({0})", "{0}.softmax(1)", "{0}.sin()"),
    *(
        "F.layer_norm({0} + RAMP, [SIZE], {1}[1].to(({0} + RAMP).dtype))",
        "{0} + {1}.sum(0)",
        "{0}.clone()",
        "{0} * 1",
        "{0}.flip(0)",
    ),
    *(
        "{0}.detach()",
        "{0}.detach().tanh() * {1}",
        "compute_cos_without_grad({0})",
        "{0}.view_as({0})",
        "{0}.tanh().view_as({0})",
        "{0}.t()",
    ),
    *("({0}.flatten() + {1}.flatten()).view(SIZE, SIZE)", "torch.cat([{0}[:2], {1}[2:]])", "{0}[ROWS]"),
    *("torch.cat({0}.chunk(2)[::-1])", "({0} * RAMP).square().sqrt().tanh()", "Cube.apply({0}.tanh())"),
    *("F.dropout({0}, 0.3)", "{0} + torch.randn_like({0})", "multiply_without_autocast({0}, {1}.tanh())"),
    "checkpoint(lambda x: F.dropout(x.sin(), 0.2) * x, {0}, use_reentrant=False)",
]
EFFECTS = ["{0}.mul_(0.5)", "{0}[1].add_({1}[0].tanh())", "scale_without_grad({0})", "torch._dynamo.graph_break()"]
CALLS = [
    *["{}({})"] * 14,
    *["checkpoint({}, {}, use_reentrant=False)"] * 2,
    "checkpoint({}, {}, use_reentrant=True)",
    "torch.no_grad()({})({})",
    "add_saved_tensor_hooks({})({})",
]
EAGER_VALUES = [
    "{0}.detach()",
    "{0}.view_as({0})",
    "{0} * {1}.tanh()",
    "{0} + {1}",
    "{0}.tanh()",
    "Cube.apply({0}.tanh())",
    "{0} * 1",
]
WRITES = ["{0}.mul_(0.5)", "{0} += {1}", "{0}[2].zero_()", "scale_without_grad({0})"]
HOOKS = ["{0}.register_hook(halve_gradient)", "{0}.register_hook(create_recording_hook('{0}'))", "{0}.retain_grad()"]
OPTIMIZER_STEPS = [
    "optimizer.step()",
    "optimizer.step()",
    "optimizer.zero_grad()",
    "optimizer.zero_grad(set_to_none=False)",
]


@dataclass(frozen=True)
class Part:
    name: str
    input_count: int
    output_count: int
    source: str


@dataclass(frozen=True)
class Program:
    parts: tuple
    steps: tuple
    has_autocast: bool

    def format_source(self):
        used = (part.source for part in self.parts if any(part.name in step for step in self.steps))
        return "\n".join([*used, *self.steps])


def _draw_operands(rng, names):
    """Return three of `names`, preferring recent ones so that dependency chains form."""
    return [rng.choice(names[-4:] if rng.random() < 0.6 else names) for _ in range(3)]


@functools.lru_cache(1)
def draw_parts(family):
    rng, parts = random.Random(f"parts {family}"), []
    for part_index in range(PART_COUNT):
        inputs = [f"a{index}" for index in range(rng.randint(1, 3))]
        names, lines = list(inputs), []
        for _ in range(rng.randint(1, 6)):
            lines.append(f"v{len(names)} = {rng.choice(VALUES).format(*_draw_operands(rng, names))}")
            names.append(f"v{len(names)}")
            if rng.random() < 0.08:
                lines.append(rng.choice(EFFECTS).format(*_draw_operands(rng, names)))
        outputs = [names[-1], *_draw_operands(rng, names)[: rng.choice([0, 0, 1, 1, 2])]]
        body = "".join(f"    {line}\n" for line in (*lines, f"return ({', '.join(outputs)},)"))
        parts.append(
            Part(f"part{part_index}", len(inputs), len(outputs), f"def part{part_index}({', '.join(inputs)}):\n{body}")
        )
    return tuple(parts)


def draw_program(seed):
    rng, parts = random.Random(f"program {seed}"), draw_parts(seed // FAMILY_SIZE)
    has_autocast = seed // FAMILY_SIZE % 4 == 3
    names, steps = ["x", "p0", "p1", "p2"], []
    leaves = names[1:]

    def add_name():
        names.append(f"t{len(names)}")
        return names[-1]

    def draw_call():
        part = rng.choice(parts)
        arguments = _draw_operands(rng, names) if rng.random() < 0.15 else rng.sample(names[-6:], 3)
        if "_(" in part.source:  # Eager rejects a write to a leaf.
            arguments = [f"{name} * 1" if name in leaves else name for name in arguments]
        callee = f"compile_part({part.name})" if rng.random() < 0.85 else part.name
        callee = f"autocast({callee})" if has_autocast and rng.random() < 0.6 else callee
        text = rng.choice(CALLS).format(callee, ", ".join(arguments[: part.input_count]))
        return f"{', '.join(add_name() for _ in range(part.output_count))}, = {text}"

    def draw_differentiation():
        loss = f"compute_loss({', '.join(_draw_operands(rng, names)[: rng.choice([1, 1, 2, 3])])})"
        graph_flags = rng.choice(["", "", ", retain_graph=True", ", retain_graph=True", ", create_graph=True"])
        if rng.random() < 0.6:
            return f"run_backward({loss}{graph_flags})"
        sources = dict.fromkeys([rng.choice(leaves), rng.choice(names)])
        targets = ", ".join(add_name() for _ in sources)
        return f"{targets}, = compute_gradients({loss}, [{', '.join(sources)}]{graph_flags})"

    for _ in range(rng.randint(1, 3)):
        steps.append(draw_call())
        for _ in range(rng.randint(0, 4)):
            selector, operands = rng.random(), _draw_operands(rng, names)
            if selector < 0.45:
                steps.append(draw_call())
            elif selector < 0.7:
                steps.append(f"{add_name()} = {rng.choice(EAGER_VALUES).format(*operands)}")
            elif selector < 0.85:
                steps.append(rng.choice(WRITES).format(rng.choice(names[4:]), operands[1]))
            else:
                steps.append(f"if try_observe({operands[0]}): {rng.choice(HOOKS).format(*operands)}")
        steps.append(draw_differentiation())
        if "graph" not in steps[-1] and rng.random() < 0.85:
            steps += rng.sample(OPTIMIZER_STEPS, rng.randint(0, 2))
            steps.append(f"record_state({', '.join(names)})")
            steps += (f"{name} = {name}.detach()" for name in names[4:] if rng.random() < 0.95)
    return Program(parts, (*steps, f"record_state({', '.join(names)})"), has_autocast)
