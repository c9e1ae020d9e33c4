"""Ships the top-level configs/ and docs/ inside the package. The rest is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

config_folders = [
    f"pyrl.configs.{name}" for name in find_namespace_packages("configs", exclude=["*__pycache__"])
]

setup(
    packages=[*find_packages(include=["pyrl", "pyrl.*"]), "pyrl.configs", "pyrl.docs", *config_folders],
    package_dir={"pyrl": "pyrl", "pyrl.configs": "configs", "pyrl.docs": "docs"},
    # `pyrl configs KEY` reads the manual's tables.
    package_data={"pyrl": ["py.typed"], "pyrl.docs": ["*.md"]},
)
