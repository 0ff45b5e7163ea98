"""Sets up torchrun's ranks for an example, on GPUs or as CPU processes, and takes them down."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported any later, it would hold the group as a default argument
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


def run_on_mesh(work: Callable[[DeviceMesh], None]) -> None:
    """`work` must keep no tensor when it returns, since a tensor's graph holds the group too."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    work(mesh)
    # gloo's threads need the GIL to free a backward pass's last collective, and abort the process
    # if Python is exiting by then. They are joined only when nothing holds their group. In recent
    # versions of torch the mesh does, and DTensor's caches never let go of the mesh.
    getattr(mesh, "_pg_registry", {}).clear()
    # Older versions free a group with the GIL held, and would then wait for those threads for ever.
    # They release it to free a backend, so that goes last.
    backend = dist.group.WORLD._get_backend(torch.device(device))
    dist.destroy_process_group()
    del backend
