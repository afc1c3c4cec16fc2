"""Installed outside the checkout, zerotune trains, presets included."""

import shutil
import subprocess
import sys

import pytest
from support.launch import ROOT, flags, metrics, shell


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_trains(tmp_path, job, way):
    copy, site = tmp_path / "copy", tmp_path / "site"
    for name in ("app", "ds_configs"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if way == "wheel":
        subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, copy], check=True)
        (source,) = tmp_path.glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m copy"):
            subprocess.run(["git", *command.split()], cwd=copy, check=True, capture_output=True)
        source = f"git+file://{copy}"
    subprocess.run([*pip, "install", *offline, "--target", site, source], check=True)
    modules = [{path.relative_to(root) for path in root.rglob("*.py")} for root in (copy / "app", site / "zerotune")]
    assert modules[0] <= modules[1]
    shutil.rmtree(copy)

    place = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}
    assert str(site) in shell(sys.executable, "-c", "import zerotune.ds_configs as d; print(d.__file__)", **place).out
    result = shell(site / "bin/zerotune", "train", *flags(**job, ds_file="zero2"), **place).succeeded()
    assert "ZeRO stage 2" in result.err and len(metrics(job["output_dir"])) == 3
