"""Modelyard as installed from a wheel or from git, with none of the development packages."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.fixtures import ROOT
from tests.support.servers import UNCHECKED, environment
from tests.support.up import run_snippets, up

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "build", "--wheel", "-o", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Return a function that installs Modelyard anew, into one shared environment."""
    folder = tmp_path_factory.mktemp("installed")

    def install(requirement):
        setup = ["sh", ROOT / "scripts" / "setup.sh", "env", "--reinstall-package=modelyard"]
        subprocess.run([*setup, requirement], cwd=folder, check=True)
        return folder / "env" / "bin" / "modelyard"

    return install


def test_the_wheel_has_every_file_of_the_package(wheel):
    listing = ["git", "ls-files", "modelyard"]
    tracked = subprocess.check_output(listing, cwd=ROOT / "src", text=True).splitlines()

    assert tracked
    assert set(tracked) - set(zipfile.ZipFile(wheel).namelist()) == set()


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_releases_and_serves_a_model(
    form, wheel, install, tiny, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    program = install(wheel if form == "wheel" else f"modelyard @ git+{ROOT.as_uri()}")
    options = ["--name=tiny", "--set=generation.max_tokens=8", "--set=checks.profile.seconds=1"]
    if form == "git":  # It installs the same files as the wheel, whose release runs every check.
        options += [f"--set=checks.{check}.enabled=false" for check in UNCHECKED]

    with up(tmp_path, tiny(), *options, program=[program]) as printed:
        assert all(run_snippets(printed))
        # The same spec again waits for the checks that run after promotion.
        argv = [program, "release", tiny(), *options]
        subprocess.run(argv, env=environment(tmp_path, {"MODELYARD_API_KEY": None}), check=True)

    assert str(ROOT / "src") not in printed
