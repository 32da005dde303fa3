"""Graph-to-graph passes. `torch_backend/compiler.py` lists them in order, in one function for each kind of graph.

1. `prepare_dynamo_graph`, before AOTAutograd traces it: `masks`, and the corrections in `lowering/compat`.
   Tracing applies `decompositions` and `complex_numbers`, with eager's layouts from `strides`.
2. `partition_joint_graph`, for training: `recomputation` with `chunked_loss`, `partition`, and the saved images of
   `layouts`. `random_ops` keeps eager's random numbers through it, and through dead code elimination.
3. `plan_graph`, for every aten graph, exports included: `foreach`, `complex_numbers`, `interpolation`, `library_calls`
   and `layouts`, and then lowering. It runs again on the same graph for each size class and target.

Two passes make several graphs from one, so they run before `plan_graph` where the variants are chosen:
`hoist_constants` for frozen weights, and `gradients` for each set of outputs that a backward ignores.
"""
