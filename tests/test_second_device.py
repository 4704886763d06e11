import json
import shutil
import subprocess
import sys

import pytest

from tests import world
from tests.whole_journey import journey


@pytest.mark.usefixtures("fp32")
@pytest.mark.parametrize("kind", ["facts_run", "no_residual_run"])
def test_every_operation_gives_the_cpus_numbers_on_a_device_as_strict_as_a_gpu(
    kind, request, tmp_path
):
    copy_of_run = shutil.copytree(request.getfixturevalue(kind), tmp_path / "run")
    command = [sys.executable, "-m", "tests.whole_journey", copy_of_run, tmp_path / "there"]
    finished = subprocess.run(command, cwd=world.ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    device, found = json.loads(finished.stdout.splitlines()[-1])
    assert device == "pretend"
    assert found == pytest.approx(journey(copy_of_run, tmp_path / "here")[1], rel=2e-3)
