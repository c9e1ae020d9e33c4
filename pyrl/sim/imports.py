"""Imports the user's modules, which may themselves import a simulator."""

from pyrl.config.imports import CustomImports
from pyrl.sim.maniskill2.linking import prepare_sapien_import
from pyrl.sim.vulkan.choice import offer_bundled_driver


def import_user_modules(imports: CustomImports) -> None:
    if imports.modules:
        prepare_sapien_import()
        offer_bundled_driver()
        imports.apply()
