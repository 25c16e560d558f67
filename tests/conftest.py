from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def reference():
    folder = Path(__file__).parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the reference data are under other licences and are not beside this checkout")
    return folder
