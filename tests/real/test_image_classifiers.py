"""The published ResNet-50, released with the default checks."""

import pytest

from tests.support.images import data_url, encoded, photo
from tests.support.servers import running

pytestmark = pytest.mark.slow


def test_resnet_50_is_verified_and_recognizes_a_palace(tmp_path):
    with running(tmp_path, access_log=False) as yard:
        done = yard.run(
            "release", "microsoft/resnet-50", "--set=checks.profile.seconds=1", "--json"
        )
        assert done.returncode == 0, done.stderr
        checks = yard.client.show("resnet-50").checks
        palace = data_url(encoded(photo("china.jpg"), "JPEG"))
        (result,) = yard.client.inference.classify("resnet-50", [palace])

    assert checks["fidelity"].metrics["pcc"] > 0.99999
    assert checks["sanity"].metrics["problems"] == 0
    assert checks["stress"].metrics["latency"] > 0
    assert checks["profile"].metrics["requests_per_second"] > 0
    assert result["label"] == "palace"
    assert len(result["scores"]) == 1000
