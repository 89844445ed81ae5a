import edgeship
import numpy as np
import pytest
import torch


def test_a_module_is_built_run_and_checked():
    torch.manual_seed(0)
    module = torch.nn.Linear(5, 3).eval()
    bundle = edgeship.build(module, (torch.randn(2, 5),))
    fresh = torch.randn(2, 5)
    with edgeship.connect(bundle, "local", threads=1) as session:
        outputs = session.run(fresh.numpy())
        assert session.benchmark(fresh.numpy()).p50_ms > 0
    np.testing.assert_allclose(outputs["output"], module(fresh).detach().numpy(), rtol=1e-4, atol=1e-6)
    assert edgeship.check(bundle, "local").passed
    assert edgeship.Bundle.open(bundle.path) == bundle

    module.reset_parameters()
    other = edgeship.build(module, (fresh,))
    same = {name for name, digest in other.manifest.files.items() if digest == bundle.manifest.files[name]}
    assert same == {"agent", "model.o"}


def test_build_tells_what_it_did_on_the_callers_behalf(caplog):
    edgeship.build(torch.nn.Linear(5, 3), (torch.randn(2, 5),))
    assert "put in eval mode" in caplog.text


def test_run_raises_what_stops_it_and_still_reports(tmp_path):
    (tmp_path / "deploy.yaml").write_text("modles: {}")
    with pytest.raises(edgeship.ConfigError, match="Did you mean `models`"):
        edgeship.run(tmp_path / "deploy.yaml", out=tmp_path / "out")
    assert '"passed": false' in (tmp_path / "out/report.json").read_text()


def test_every_public_name_exists():
    assert all(callable(getattr(edgeship, name)) for name in edgeship.__all__)
