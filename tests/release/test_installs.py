"""Each way to install the package runs the main job from outside the checkout.

The two environments stay in build/release, because torch takes minutes to install.
"""

import json
import os
import re
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers

from support.adapters import peft_adapter
from support.parity import assert_close, mean_kl, reference_greedy
from support.tiny import reference_logits

pytestmark = [pytest.mark.release, pytest.mark.hub]

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
FALLBACK_WARNING = "slower torch backend"


def run(*command, cwd=None, **variables):
    """Run a command with none of the variables that would choose how the package is built or found."""
    inherited = {
        name: value for name, value in os.environ.items() if not re.match("TORCH_LM_|PYTHONPATH", name)
    }
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


class Expected(NamedTuple):
    adapter: Path
    answer: str
    logits: torch.Tensor


class Environment:
    def __init__(self, name, constraints):
        self.folder, self.constraints = ROOT / "build" / "release" / name, constraints
        self.python = self.folder / "bin" / "python"
        if not (self.folder / "bin" / "pip").exists():
            venv.create(self.folder, with_pip=True, symlinks=True)

    def install(self, target, **variables):
        """Returns the build's log."""
        run(self.python, "-m", "pip", "uninstall", "--yes", "torch_lm_utils")
        arguments = ("install", "--verbose", "--constraint", self.constraints, target)
        return run(self.python, "-m", "pip", *arguments, **variables).stderr

    def check_main_job(self, expected, folder, backend="native"):
        """Returns what `info()` says there."""
        done = run(
            self.python,
            Path(__file__).with_name("main_job.py"),
            MODEL,
            expected.adapter,
            QUESTION,
            cwd=folder,
        )
        report = json.loads(done.stdout)
        assert Path(report["file"]).is_relative_to(self.folder)
        assert report["typed"]
        assert report["info"]["backend"] == backend
        assert done.stderr.count(FALLBACK_WARNING) == (backend == "torch")
        assert report["answer"] == expected.answer
        exact, quantized = torch.tensor(report["logits"])
        assert_close(exact, expected.logits, atol=2e-3)
        assert mean_kl(quantized, expected.logits) < 0.02
        command = run(
            self.folder / "bin" / "torch-lm", "chat", MODEL, QUESTION, "--max-new-tokens", "3", cwd=folder
        )
        assert command.stdout.strip()
        return report["info"]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """An adapter that PEFT made, and what transformers answers with it."""
    folder = tmp_path_factory.mktemp("adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    oracle, tokenizer = (
        peft_adapter(base, folder, strength=0.02),
        transformers.AutoTokenizer.from_pretrained(MODEL),
    )
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    answer = tokenizer.decode(reference_greedy(oracle, prompt, 12))
    return Expected(folder, answer, reference_logits(oracle, prompt)[-1])


@pytest.fixture(scope="module")
def pinned():
    return Environment("pinned", ROOT / "constraints.txt")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes the sdist, which ends up beside the wheel, and then the wheel from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, TORCH_LM_REQUIRE_NATIVE="1")
    return next(folder.glob("*.whl"))


def test_the_archives_hold_the_package_and_no_build_products(wheel):
    with zipfile.ZipFile(wheel) as archive, tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as sdist:
        names, sources = archive.namelist(), sdist.getnames()
    assert {re.split("[/-]", name)[0] for name in names} == {"torch_lm_utils", "torch_lm_cli"}
    assert sum(name.endswith(".so") for name in names) == 1
    assert any(name.endswith("/LICENSE") for name in names)
    assert not [name for name in sources if re.search(r"\.(so|pyc)$|/(\.venv|build)/", name)]


def test_a_wheel_built_from_the_sdist(wheel, pinned, expected, tmp_path):
    pinned.install(wheel)
    version = pinned.check_main_job(expected, tmp_path)["torch"].partition("+")[0]
    assert f"torch=={version}" in pinned.constraints.read_text().splitlines()


def test_the_same_wheel_on_the_oldest_torch_and_other_dependencies(wheel, expected, tmp_path):
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = dict(re.findall(r"(\w+)>=([\d.]+)", " ".join(requirements)))
    constraints = tmp_path / "oldest.txt"
    constraints.write_text("".join(f"{name}=={floor}.*\n" for name, floor in floors.items()))
    oldest = Environment("oldest", constraints)
    oldest.install(wheel)
    assert oldest.check_main_job(expected, tmp_path)["torch"].startswith(f"{floors['torch']}.")


def test_an_install_from_git(pinned, expected, tmp_path):
    """This one installs the last commit, not the working tree."""
    pinned.install(f"git+{ROOT.as_uri()}", TORCH_LM_CUDA="OFF")
    assert pinned.check_main_job(expected, tmp_path)["cuda_build"] is None


def test_a_clang_build_without_openmp(pinned, expected, tmp_path):
    assert "compiler identification is Clang" in pinned.install(ROOT, CXX="clang++", TORCH_LM_CUDA="OFF")
    module = next(pinned.folder.glob("lib/*/site-packages/torch_lm_utils/_native*.so")).read_bytes()
    assert not re.search(rb"lib[gi]?omp|libtorch", module)
    pinned.check_main_job(expected, tmp_path)


def test_an_install_with_no_compiler_falls_back_and_says_so_once(pinned, expected, tmp_path):
    pinned.install(ROOT, CXX=str(tmp_path / "no-compiler"))
    assert "compiler" in pinned.check_main_job(expected, tmp_path, backend="torch")["fallback_reason"]


@pytest.mark.parametrize("switch", ["TORCH_LM_REQUIRE_NATIVE", "TORCH_LM_CUDA"])
def test_an_install_that_insists_on_kernels_does_not_fall_back(pinned, switch, tmp_path):
    with pytest.raises(AssertionError, match="CMake configuration failed"):
        pinned.install(ROOT, CXX=str(tmp_path / "no-compiler"), **{switch: "ON"})
