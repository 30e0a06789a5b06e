"""What each process of a small process group runs."""

import os
from dataclasses import replace

import torch
from torch import distributed


def second_gradients(job, rank=0, workers=1):
    """The second step's losses and gradients. The first fills the queues, at a rate that moves no weight."""
    learner, batches = replace(job, train=job.train.model_copy(update={"rate": 1e-60})).start(rank, workers)
    learner.step(0, batches.share(0))
    losses = learner.backward(batches.share(1))
    return losses, torch.cat([each.grad.flatten() for each in learner.parameters if each.grad is not None])


def work(rank, jobs, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
    for pairing, job in jobs.items():
        result = second_gradients(job, rank, 2)
        if rank == 0:
            torch.save(result, folder / "-".join(pairing))
    distributed.destroy_process_group()
