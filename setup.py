"""Ships the top-level configs/ folder inside the package, as pyrl.configs. The rest is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

config_folders = [
    f"pyrl.configs.{name}" for name in find_namespace_packages("configs", exclude=["*__pycache__"])
]

setup(
    packages=[*find_packages(include=["pyrl", "pyrl.*"]), "pyrl.configs", *config_folders],
    package_dir={"pyrl": "pyrl", "pyrl.configs": "configs"},
    package_data={"pyrl": ["py.typed"]},
)
