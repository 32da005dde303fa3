"""The behaviours of torch that `serialization.py` works around. See `tests/unpatched.py`."""

from base64 import b64encode

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.compiler._cache import CacheArtifactManager
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv


def test_an_unpickled_graph_module_cannot_be_called():
    content = GraphPickler.dumps(make_fx(lambda x: x.sin(), tracing_mode="fake")(torch.ones(3)), Options(None))
    with pytest.raises(NotImplementedError, match="forward"):
        GraphPickler.loads(content, FakeTensorMode(shape_env=ShapeEnv()))(torch.ones(3))


def test_one_unknown_artifact_type_discards_all_artifacts():
    with CacheArtifactManager.with_fresh_cache():
        CacheArtifactManager.record_artifact("pgo", "first", b"content")
        CacheArtifactManager.record_artifact("aot_autograd", "second", b"content")
        content, _ = CacheArtifactManager.serialize()
    assert len(CacheArtifactManager.deserialize(content)) == 2
    assert CacheArtifactManager.deserialize(content.replace(b64encode(b"pgo"), b64encode(b"new"))) is None
