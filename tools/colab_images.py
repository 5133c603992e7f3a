"""Python environments that start as Colab's runtimes do, on a CPU.

The versions are from the three `pip-freeze` listings of github.com/googlecolab/backend-info, at
commit 003ff57. CUDA's libraries and libtpu are left out.
"""

from __future__ import annotations

import dataclasses
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

COMMON = (
    "pip==26.2.2.* numpy==2.1.3 scipy==1.16.3 matplotlib==3.10.0 pandas==2.2.3 scikit-learn==1.6.1 "
    "joblib==1.6.0 tqdm==4.67.3 absl-py==2.0.0 cloudpickle==3.1.2 optax==0.2.8 ml_dtypes==0.6.0 "
    "ipython==7.34.0 ipykernel==6.17.1 ipywidgets==7.7.1 traitlets==5.7.1 jupyter_client==7.4.9 "
    "nbclient==0.10.4 setuptools==80.10.2 jax==0.11.1 jaxlib==0.11.1 huggingface_hub==1.33.0 "
    "tokenizers==0.23.3 safetensors==0.8.0"
)

# What Colab's own module does when the reader picks a file in the upload box.
UPLOAD_BOX = """
import os, shutil
def upload():
    return {os.path.basename(shutil.copy(os.environ["UPLOAD"], ".")): b""}
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Image:
    name: str
    packages: str = ""  # Beyond COMMON.


GPU = Image(
    name="the GPU image",
    packages="mlxtend==0.23.4 jax-cuda13-plugin==0.11.1 nvidia-cuda-nvcc==13.0.88 "
    "nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.4.92 nvidia-cuda-runtime==13.0.96",
)
CPU = Image(name="the CPU image", packages="mlxtend==0.23.4")
TPU = Image(name="the TPU image", packages="jax==0.11.2 jaxlib==0.11.2")


def run(*command: object, cwd: Path, **environment: str) -> str:
    """Run a program on the CPU. Unlike the course's own children, it cannot see the checkout."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "PALLAS_LAB_COMPILERS": ""}
    variables["PIP_NO_COMPILE"] = "0"  # To pip, this means --no-compile.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=cwd, env=variables | environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stdout[-3000:]}{done.stderr[-6000:]}")
    return done.stdout


def build_common(folder: Path) -> None:
    """Install what the images share, once."""
    run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    run(folder / "bin/python", "-m", "pip", "install", *COMMON.split(), cwd=folder)


class Runtime:
    """One freshly started image, in a folder of its own."""

    def __init__(self, image: Image, common: Path, home: Path) -> None:
        self.image, self.home, self.python = image, home, home / "env/bin/python"
        self.site_packages = home / "env/lib/python3.13/site-packages"
        shutil.copytree(common, home / "env", symlinks=True, copy_function=os.link)
        if image.packages:
            self.run("-m", "pip", "install", *image.packages.split())
        (colab := home / "colab/google/colab").mkdir(parents=True)
        (colab / "files.py").write_text(UPLOAD_BOX, "utf-8")
        (colab / "output.py").touch()  # JAX imports this when it finds itself in Colab.

    def empty_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.home))

    def run(self, *arguments: object, cwd: Path | None = None, **environment: str) -> str:
        return run(self.python, *arguments, cwd=cwd or self.empty_folder(), **environment)

    def versions(self) -> dict[str, str]:
        found = importlib.metadata.distributions(path=[str(self.site_packages)])
        return {package.name.lower().replace("_", "-"): package.version for package in found}

    def open_alone(self, notebook: str, upload: Path | None = None) -> None:
        """Run a notebook's JSON in a real kernel, with no file beside it."""
        folder = self.empty_folder()
        (folder / "lesson.ipynb").write_text(notebook, "utf-8")
        self.run(
            "-c",
            "from nbclient.cli import main; main()",
            "lesson.ipynb",
            cwd=folder,
            PATH=f"{self.python.parent}{os.pathsep}{os.environ['PATH']}",
            PYTHONPATH=str(self.home / "colab"),
            UPLOAD=str(upload),
        )
