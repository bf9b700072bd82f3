"""The package, installed outside the checkout into an environment that already has vLLM."""

import os
import shutil
import subprocess

import pytest

from tests.checkpoints import checkpoint, serve_flags
from tests.deploy.files import DEPLOY, ROOT
from tests.server import PICTURES, serve

pytestmark = pytest.mark.slow


class Environment:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "env/bin"

    def run(self, *command):
        variables = os.environ | {"PATH": f"{self.bin}:{os.environ['PATH']}", "PYTHONPATH": ""}
        return subprocess.check_output(command, cwd=self.folder, env=variables, text=True)

    def pip(self, verb, *arguments):
        return self.run("uv", "pip", verb, "--python", self.bin / "python", *arguments)

    def packages(self):
        return set(self.pip("list", "--format=freeze").split())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("install"))
    environment.run(ROOT / "scripts/make-env.sh", "env")
    yield environment
    shutil.rmtree(environment.folder)


@pytest.fixture
def environment(built):
    """vLLM without the plugin, and without a dependency that only the plugin brings."""
    built.pip("uninstall", "vllm-tofu", "matplotlib")
    return built


def from_wheel(environment):
    environment.run("uv", "build", "--quiet", "--out-dir", "dist", ROOT)  # By way of the sdist.
    environment.run("pip", "install", "--quiet", *environment.folder.glob("dist/*.whl"))


def from_git(environment):
    environment.run("pip", "install", "--quiet", f"git+{ROOT.as_uri()}")


def as_the_dockerfile_does(environment):
    root, context = environment.folder / "image", (DEPLOY / "Dockerfile.dockerignore").read_text()
    for line in (DEPLOY / "Dockerfile").read_text().splitlines():
        instruction, _, rest = line.replace(" /opt/", f" {root}/opt/").partition(" ")
        if instruction == "COPY":
            *sources, target = rest.split()
            assert {f"!{source}" for source in sources} <= set(context.split())
            environment.run("mkdir", "-p", target)
            for source in (ROOT / source for source in sources):
                environment.run("cp", "-r", f"{source}/." if source.is_dir() else source, target)
        elif instruction == "RUN":
            environment.run("sh", "-c", rest)


@pytest.mark.parametrize("install", [from_wheel, from_git, as_the_dockerfile_does])
def test_install_adds_the_plugin_with_its_profiles_and_changes_nothing(environment, install):
    before = environment.packages()
    install(environment)
    assert before < environment.packages()
    assert "bench" in environment.run("vllm-tofu", "--help")
    [package] = environment.folder.glob("env/lib/python*/site-packages/vllm_tofu")
    profiles = {
        path.name for path in (ROOT / "vllm_tofu/profiles/shipped").iterdir() if path.is_file()
    }
    assert profiles and profiles <= {path.name for path in (package / "profiles/shipped").iterdir()}


@pytest.mark.serving
def test_wheel_serves_a_fused_request(environment, monkeypatch):
    from_wheel(environment)
    model, flags = checkpoint("internvl"), serve_flags("internvl")
    monkeypatch.chdir(environment.folder)
    monkeypatch.setattr("sys.executable", str(environment.bin / "python"))
    with serve(model, *flags, "--tofu-config.keep", 0.5) as server:
        stats = server.chat(PICTURES[:2])["tofu"]
    assert 0 < stats["tokens_out"] <= stats["tokens_in"] / 2
