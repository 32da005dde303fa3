"""Dispatches a call to the code for its size class, and compiles that code at the first call in each class."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from uopc.lowering.size_classes import SizeClass, Symbols

Forward = Callable[..., Any]
_MAX_CACHED_SIZES = 4096  # The dispatch cache is cleared when it holds this many tuples of sizes.


class SizeClassDispatcher:
    def __init__(
        self, symbols: Symbols, compile_size_class: Callable[[Mapping[str, SizeClass]], Forward], is_boxed: bool
    ) -> None:
        self._symbols, self._compile_size_class, self._is_boxed = symbols, compile_size_class, is_boxed
        self._sources = [(symbol.input_index, symbol.dimension) for symbol in symbols.symbols]
        self._by_class: dict[tuple[SizeClass, ...], Forward] = {}
        self._by_sizes: dict[tuple[int, ...], Forward] = {}

    def forward(self, *inputs: Any) -> Any:
        values = inputs[0] if self._is_boxed else inputs
        sizes = tuple([values[index] if dim is None else values[index].size(dim) for index, dim in self._sources])
        return (self._by_sizes.get(sizes) or self.get_code(sizes))(*inputs)

    def get_code(self, sizes: tuple[int, ...]) -> Forward:
        """Return the code for the class of `sizes`, compiling it if needed."""
        classes = tuple(symbol.classify_size(size) for symbol, size in zip(self._symbols.symbols, sizes, strict=True))
        if classes not in self._by_class:
            self._by_class.setdefault(classes, self._compile_size_class(self._symbols.classify_sizes(sizes)))
        if len(self._by_sizes) >= _MAX_CACHED_SIZES:
            self._by_sizes.clear()
        return self._by_sizes.setdefault(sizes, self._by_class[classes])
