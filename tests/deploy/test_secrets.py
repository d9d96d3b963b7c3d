"""deploy/bin/stepwell-secrets, on a folder that it has filled before."""

import shutil

from tests.deploy.programs import ROOT, run


def test_the_token_of_prometheus_is_added_or_replaced_by_itself(tmp_path):
    def generate():
        run(ROOT / "deploy/bin/stepwell-secrets", tmp_path)
        return (tmp_path / "server/tokens").read_text().splitlines()

    first = generate()
    assert generate() == first
    shutil.rmtree(tmp_path / "metrics")

    second = generate()

    token = (tmp_path / "metrics/token").read_text().strip()
    assert second == [*first[:3], f"{token} read # Prometheus"] != first
    assert (tmp_path / "metrics/ca.crt").read_text() == (tmp_path / "server/ca.crt").read_text()
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))
