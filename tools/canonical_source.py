"""Reduce a kernel's source to a form that is invariant under consistent renaming and under changes to comments.

Each name that the source declares becomes its number in order of first occurrence: in the file for a global name, and
in the function or macro for a local one. Keywords, built-ins, library functions and literals are compared verbatim.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

COMMENT_OR_STRING = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\.?\d(?:[eEpP][+-]|[\w.])*|\w+|->|\+\+|--|&&|\|\||##|[<>=!+*/&|^-]=|\S')
KEYWORD = re.compile(
    r"__\w+|_Bool|_Float16|_Pragma|alignas|asm|auto|break|case|char|class|const|constexpr|continue|decltype|default|do"
    r"|double|else|enum|extern|false|float|for|goto|if|inline|int|long|operator|restrict|return|short|signed|sizeof"
    r"|static|struct|switch|template|true|typedef|typename|union|unsigned|using|void|volatile|while"
    r"|blockDim|blockIdx|gridDim|threadIdx|warpSize"
)
EXPRESSION_KEYWORDS = frozenset({"case", "defined", "do", "else", "goto", "return", "sizeof"})
ENTRY_POINT_PREFIX = "uopc_"


class Definition(NamedTuple):
    """A top-level item of a C, CUDA or HIP file: a preprocessor line, a declaration or a function."""

    tokens: list[str]
    global_names: frozenset[str]
    local_names: frozenset[str]
    macro_variables: frozenset[str] = frozenset()  # Declared in a macro's body, where other macros can refer to them.


@functools.lru_cache(maxsize=64)
def canonicalize_source(source: str) -> str:
    is_triton = re.search(r"^import triton$", source, re.MULTILINE)
    return _canonicalize_python(source) if is_triton else _canonicalize_c(source)


def _canonicalize_c(source: str) -> str:
    definitions = _remove_unused_definitions([_parse_definition(text) for text in _split_definitions(source)])
    global_names = frozenset().union(*(definition.global_names for definition in definitions))
    macro_variables = frozenset().union(*(definition.macro_variables for definition in definitions))
    for definition in definitions:  # A macro's variable that another definition uses has file scope.
        global_names |= macro_variables.intersection(definition.tokens) - definition.local_names
    global_numbers: dict[str, int] = {}
    lines = []
    for definition in definitions:
        local_numbers: dict[str, int] = {}
        tokens = []
        for token in definition.tokens:
            if token in global_names:
                tokens.append(f"@{global_numbers.setdefault(token, len(global_numbers))}")
            elif token in definition.local_names:
                tokens.append(f"${local_numbers.setdefault(token, len(local_numbers))}")
            else:
                tokens.append(token)
        lines.append(" ".join(tokens))
    return "\n".join(lines)


def _split_definitions(source: str) -> Iterator[str]:
    """Yield the top-level items of `source`, without comments."""
    code = COMMENT_OR_STRING.sub(lambda match: match[1] or " ", source.replace("\\\n", " "))
    pending_lines, brace_depth = [], 0
    for line in filter(None, map(str.strip, code.splitlines())):
        pending_lines.append(line)
        brace_depth += line.count("{") - line.count("}")
        if brace_depth == 0 and (line.startswith("#") or line.endswith((";", "}", ")"))):
            yield "\n".join(pending_lines)
            pending_lines = []
    yield "\n".join(pending_lines)


@functools.lru_cache(maxsize=1024)  # Every source repeats the prelude.
def _parse_definition(text: str) -> Definition:
    tokens = TOKEN.findall(text)
    if macro := re.match(r"#\s*define\s+(\w+)(?:\(([^)]*)\))?", text):
        body = TOKEN.findall(text[macro.end() :])
        parameters = frozenset(re.findall(r"\w+", macro[2] or ""))
        variables = frozenset(name for name, _ in _find_declarations(body)) - parameters
        return Definition(tokens, frozenset({macro[1]}), parameters | variables, variables)
    if text.startswith("#"):
        return Definition(tokens, frozenset(), frozenset())
    is_struct = "struct" in tokens or "union" in tokens
    is_prototype = tokens[-2:] == [")", ";"] and not {"typedef", "=", "{"} & set(tokens)
    declarations = list(_find_declarations(tokens))
    global_names = frozenset(name for name, depth in declarations if depth == 0 and not is_prototype)
    local_names = frozenset(name for name, depth in declarations if depth > 0)
    if is_struct and tokens[-1] == ";":  # Other definitions refer to its members.
        return Definition(tokens, global_names | local_names, frozenset())
    return Definition(tokens, global_names, local_names)


def _find_declarations(tokens: list[str]) -> Iterator[tuple[str, int]]:
    """Yield each name whose first occurrence in `tokens` declares it, with the bracket depth of its scope."""
    seen_names, depth = set(), 0
    for index, token in enumerate(tokens):
        if token in ("(", "{"):
            depth += 1
        elif token in (")", "}"):
            depth -= 1
        elif token not in seen_names and token.isidentifier():
            seen_names.add(token)
            if index == 0 or KEYWORD.fullmatch(token):
                continue
            previous, following = tokens[index - 1], tokens[index + 1 : index + 3]
            if previous in ("class", "typename") or tokens[index - 3 : index] == ["template", "<", "int"]:
                yield token, depth + 1
            elif depth == 1 and previous == "," and following == [",", "("] and tokens[-1] == ")":
                yield token, 0  # A macro such as PTX defines a function with this name and parameter list.
            elif following and _is_declarator(previous, following[0], depth):
                yield token, depth


def _is_declarator(previous: str, following: str, depth: int) -> bool:
    """Return whether the first occurrence of a name between the tokens `previous` and `following` declares it.

    Generated sources include no header, so any other first occurrence is a global name or a call of a built-in.
    """
    if previous.isidentifier() and previous not in EXPRESSION_KEYWORDS:
        return following in ("=", ";", ",", ")", "[", "(", "{", "__attribute__")
    if previous in ("*", "&", ">", "}"):
        return following in ("=", ";", ",", ")", "[") or (following == "(" and depth == 0)
    if previous == ")":
        return following in ("=", ";", "{") or (following == "(" and depth == 0)
    return previous == "," and following in ("=", ";", "[")


def _remove_unused_definitions(definitions: list[Definition]) -> list[Definition]:
    """Drop what no entry point refers to, so that a change to the prelude affects only the kernels that use it."""

    def is_root(definition: Definition) -> bool:
        names = definition.global_names
        return not names or any(name.startswith(ENTRY_POINT_PREFIX) for name in names)

    live_indices: set[int] = set()
    used_names: set[str] = set()
    new_indices = {index for index, definition in enumerate(definitions) if is_root(definition)}
    while new_indices:
        live_indices |= new_indices
        for index in new_indices:
            used_names.update(definitions[index].tokens)
        referenced = {index for index, definition in enumerate(definitions) if definition.global_names & used_names}
        new_indices = referenced - live_indices
    return [definitions[index] for index in sorted(live_indices)]


def _canonicalize_python(source: str) -> str:
    module = ast.parse(source)
    functions = [statement for statement in module.body if isinstance(statement, ast.FunctionDef)]
    assignments = [statement for statement in module.body if isinstance(statement, ast.Assign)]
    global_names = [*(function.name for function in functions), *_find_bound_names(*assignments)]
    global_renaming = {name: f"g{number}" for number, name in enumerate(global_names)}
    parameter_renaming: dict[str, str] = {}
    for function in functions:
        if ast.get_docstring(function) is not None:
            del function.body[0]
        local_renaming = {name: f"l{number}" for number, name in enumerate(_find_bound_names(function))}
        parameter_renaming |= {parameter.arg: local_renaming[parameter.arg] for parameter in function.args.args}
        function.name = global_renaming[function.name]
        _rename_variables(function, global_renaming | local_renaming)
    for assignment in assignments:
        _rename_variables(assignment, global_renaming)
        # The keys of the launch tables name functions and their parameters.
        if isinstance(assignment.value, ast.Dict):
            for key in assignment.value.keys:
                if isinstance(key, ast.Constant) and isinstance(key.value, str):
                    key.value = (global_renaming | parameter_renaming).get(key.value, key.value)
    return ast.unparse(module)


def _find_bound_names(*statements: ast.stmt) -> list[str]:
    names = []
    for statement in statements:
        for node in ast.walk(statement):
            if isinstance(node, ast.arg):
                names.append(node.arg)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.append(node.id)
    return list(dict.fromkeys(names))


def _rename_variables(statement: ast.stmt, renaming: dict[str, str]) -> None:
    for node in ast.walk(statement):
        if isinstance(node, ast.arg):
            node.arg = renaming[node.arg]
        elif isinstance(node, ast.Name):
            node.id = renaming.get(node.id, node.id)
