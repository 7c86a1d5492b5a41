"""Trains a converted model in two forked processes, and checks the result."""

import gc
import multiprocessing
import sys

import torch
from torch import nn

import opreg.torch

BATCHES = torch.randint(0, 50, (2, 3, 2048, 5), generator=torch.Generator().manual_seed(0))


def make_model(storage):
    torch.manual_seed(0)
    return opreg.torch.convert(nn.Sequential(nn.EmbeddingBag(100, 8), nn.Linear(8, 1)), storage)


def train(model, optimizer, batches):
    for ids in batches:
        optimizer.zero_grad()
        model(ids).square().mean().backward()
        optimizer.step()


def in_two_processes(work):
    workers = [multiprocessing.get_context("fork").Process(target=work, args=[k]) for k in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]


def data_parallel(folder):
    def work(rank):
        torch.set_num_threads(1)
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/meet", rank=rank, world_size=2
        )
        for storage, tolerance in ((None, 1e-5), (torch.float16, 1e-2)):
            replica, whole = make_model(storage), make_model(storage)
            parallel = nn.parallel.DistributedDataParallel(replica)
            train(parallel, opreg.torch.Adam(replica.parameters(), 0.05), BATCHES[rank])
            train(whole, opreg.torch.Adam(whole.parameters(), 0.05), torch.cat(list(BATCHES), 1))
            torch.testing.assert_close(
                replica.state_dict(), whole.state_dict(), rtol=0, atol=tolerance
            )
            first = replica[0].weight.detach().clone()
            torch.distributed.broadcast(first, 0)
            assert torch.equal(first, replica[0].weight)
        # If the wrapper outlives the group, PyTorch ends gloo's threads while it holds the GIL,
        # and hangs if one of them is still dropping a tensor.
        del parallel
        gc.collect()
        torch.distributed.destroy_process_group()

    in_two_processes(work)


def hogwild(_):
    table = opreg.torch.EmbeddingBag(100, 64, mode="sum").share_memory()
    optimizer = opreg.torch.RowWiseAdagrad(table.parameters())
    optimizer.share_memory()
    before = table.weight.detach().clone()
    table(BATCHES[0, 0])  # The parent has used its threads.

    def work(rank):
        ids = torch.from_numpy(BATCHES[rank, 0].numpy() + 50 * rank)
        table(ids).backward(torch.ones(1).expand(2048, 64))
        optimizer.step()

    torch.set_num_threads(1)  # PyTorch's own operators would hang in the children otherwise.
    in_two_processes(work)
    assert (table.weight < before).all() and (optimizer.state[table.weight]["sum"] > 0).all()


if __name__ == "__main__":
    {"data_parallel": data_parallel, "hogwild": hogwild}[sys.argv[1]](sys.argv[2])
    print("agreed")
