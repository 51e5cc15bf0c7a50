"""One of torch's two processes. `speedup.py` starts it."""

import functools
import os

import workload

RANK, _ = workload.pinned()  # Importing torch starts threads.

import torch  # noqa: E402
from torch import distributed, nn  # noqa: E402
from torch.distributed import pipelining  # noqa: E402

DEVICE = torch.device(f"cuda:{RANK}" if torch.cuda.is_available() else "cpu")
# Each schedule, and the stages that ranks 0 and 1 hold.
SCHEDULES = {
    "1f1b": (pipelining.Schedule1F1B, [[0], [1]]),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, [[0, 2], [1, 3]]),
    "interleaved-zb": (pipelining.ScheduleInterleavedZeroBubble, [[0, 2], [1, 3]]),
    "zb-v": (pipelining.ScheduleZBVZeroBubble, [[0, 3], [1, 2]]),
}


class Block(nn.Module):
    def __init__(self, up, down):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.tensor(w, device=DEVICE)) for w in (up, down))

    def forward(self, x):
        return x + nn.functional.gelu(x @ self.up, approximate="tanh") @ self.down


def module(blocks):
    return nn.Sequential(*(Block(*weights) for weights in blocks))


def mean_of(losses):
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return sum(loss.item() for loss in losses) / max(len(losses), 1)


def serial(model, x, y, microbatches):
    model.zero_grad()
    losses = []
    for inputs, targets in zip(x.chunk(microbatches), y.chunk(microbatches), strict=True):
        losses.append(nn.functional.mse_loss(model(inputs), targets))
        (losses[-1] / microbatches).backward()
    return mean_of(losses)


def pipelined(kind, placement, blocks, x, y):
    count, own = sum(map(len, placement)), placement[RANK]
    modules = [module(workload.split(blocks, count)[index]) for index in own]
    stages = [
        pipelining.PipelineStage(m, index, count, DEVICE) for m, index in zip(modules, own, strict=True)
    ]
    schedule = kind(stages if len(stages) > 1 else stages[0], workload.MICROBATCHES, nn.functional.mse_loss)

    def step():
        for each in modules:
            each.zero_grad()
        losses = []
        ending = {"target": y, "losses": losses} if count - 1 in own else {}
        schedule.step(*([x] if 0 in own else []), **ending, return_outputs=False)
        return mean_of(losses)

    return step


def main():
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    store = distributed.FileStore(os.environ["TORCH_STORE"], 2)  # Unlike its TCP store, this opens no port.
    distributed.init_process_group(backend, store=store, rank=RANK, world_size=2)
    blocks, *batch = workload.arrays()
    x, y = (torch.tensor(array, device=DEVICE) for array in batch)
    steps = {
        name: functools.partial(serial, module(blocks), x, y, count) if RANK == 0 else float
        for name, count in {"serial, whole batch": 1, "serial, microbatched": workload.MICROBATCHES}.items()
    }
    steps |= {name: pipelined(*schedule, blocks, x, y) for name, schedule in SCHEDULES.items()}
    workload.serve(steps, distributed.barrier)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
