"""All the checks, in the order in which they are shown."""

from collections.abc import Iterator

from pyrl.doctor.findings import Finding
from pyrl.doctor.gpus import check_card, check_driver, check_torch, check_vulkan
from pyrl.doctor.host import check_cores, check_python, check_shared_memory
from pyrl.doctor.simulator import check_assets, check_maniskill3, check_simulator, maniskill2_version
from pyrl.launch.devices import installed_cards, visible_cards
from pyrl.sim.vulkan.choice import has_maniskill3


def examine() -> Iterator[Finding]:
    """Only children compute or render, and each sees at most one of the visible cards."""
    installed = installed_cards()
    visible = visible_cards(installed)
    yield check_python()
    has_cuda = yield from check_torch(visible)
    yield from check_driver(installed, visible)
    if has_cuda:
        yield from (check_card(gpu_id, card) for gpu_id, card in enumerate(visible))
    yield check_cores(len(visible))
    yield check_shared_memory(len(visible))
    if has_maniskill3():
        yield check_maniskill3(visible[0].token if visible else None)
    else:
        yield check_simulator(maniskill2_version())
        yield check_assets()
    yield from check_vulkan(installed, visible)
