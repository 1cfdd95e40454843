"""Ray's own accelerator managers set the variables here, as they do in an actor."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest

from tuner.errors import TuneError
from tuner.executors.visible_gpus import index_of_granted

HIP, CUDA = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
NO_SET = {"RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1"}


def gpu_opened_by_actor(slot, has_amdsmi, node_variables):
    """Returns the physical number of the GPU that the actor in one of Ray's slots would open."""
    accelerators = pytest.importorskip("ray._private.accelerators")
    from ray._private.worker import Worker

    manager = accelerators.NvidiaGPUAcceleratorManager
    if has_amdsmi:
        manager = accelerators.AMDGPUAcceleratorManager
    with mock.patch.dict(os.environ, node_variables, clear=True):
        worker = SimpleNamespace(
            core_worker=SimpleNamespace(resource_ids=lambda: {"GPU": [(slot, 1.0)]}),
            original_visible_accelerator_ids={
                "GPU": manager.get_current_process_visible_accelerator_ids()
            },
        )
        (granted,) = Worker.get_accelerator_ids_for_accelerator_resource(worker, "GPU", "^$")
        manager.set_current_process_visible_accelerator_ids([granted])
        visible = os.environ.get(HIP) or os.environ.get(CUDA) or "0,1,2,3"
        return int(visible.split(",")[index_of_granted(granted, os.environ)])


@pytest.mark.parametrize("has_amdsmi", [True, False])
@pytest.mark.parametrize("no_set", [{}, NO_SET], ids=["hiding", "not hiding"])
@pytest.mark.parametrize("listed_in", [(), (HIP,), (HIP, CUDA)], ids=str)
def test_each_actor_opens_another_of_the_nodes_gpus(has_amdsmi, no_set, listed_in):
    variables = dict.fromkeys(listed_in, "1,2,3,6") | no_set
    opened = [gpu_opened_by_actor(slot, has_amdsmi, variables) for slot in range(4)]
    assert opened == ([1, 2, 3, 6] if listed_in else [0, 1, 2, 3])


def test_two_lists_that_disagree_are_named():
    with pytest.raises(TuneError, match="Ray granted GPU 0, but HIP_VISIBLE_DEVICES is '4,5'"):
        gpu_opened_by_actor(0, False, {HIP: "4,5", CUDA: "0,1"})
