import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout


def test_the_source_root_does_not_hide_pythons_platform_module():
    assert not (ROOT / "platform" / "__init__.py").exists()
    assert not Path(python("import platform; print(platform.__file__)").strip()).is_relative_to(
        ROOT / "platform"
    )


def test_checking_a_config_imports_nothing_heavy():
    code = "import sys, tiltlab.cli, tiltlab.api; tiltlab.api.load_design('quickstart'); print(*sys.modules)"
    assert not {"torch", "ray", "pandas", "sklearn", "wandb"} & set(python(code).split())


def test_no_package_has_more_than_15_modules():
    sizes = {
        file.parent: len(list(file.parent.glob("[!_]*.py"))) for file in ROOT.glob("platform/**/__init__.py")
    }
    assert sizes and {folder: size for folder, size in sizes.items() if size > 15} == {}
