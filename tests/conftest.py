"""What every test shares."""

import os

import platformdirs

# Apart from the user's own cache, but kept between runs: the agent's runtime takes minutes to build.
os.environ["EDGESHIP_CACHE"] = os.environ.get("EDGESHIP_TEST_CACHE") or str(
    platformdirs.user_cache_path("edgeship-tests")
)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: a long suite that `make test` leaves to its own make target")
