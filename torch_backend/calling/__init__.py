"""The wrappers between Dynamo's call and the compiled graphs: autograd, control flow, dispatch and input overlap."""
