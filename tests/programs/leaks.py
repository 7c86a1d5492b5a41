"""leaks.py LOOP: print how many more bytes are in use after the loop than before it.

Resident memory would not do: it grows as malloc moves on to fresh pages, though all was freed.
"""

import contextlib
import ctypes
import gc
import sys

import numpy as np

import opreg
from opreg import core


class HeapInfo(ctypes.Structure):
    _fields_ = (
        ("first", ctypes.c_size_t * 4),
        ("hblkhd", ctypes.c_size_t),  # In blocks that were mapped one by one.
        ("middle", ctypes.c_size_t * 2),
        ("uordblks", ctypes.c_size_t),  # In all others.
        ("last", ctypes.c_size_t * 2),
    )


libc = ctypes.CDLL(None)
libc.mallinfo2.restype = HeapInfo


def bytes_in_use():
    gc.collect()
    sys._clear_type_cache()  # It holds on to the names of up to 4,096 attributes.
    info = libc.mallinfo2()
    return info.uordblks + info.hblkhd


xs = [np.ones((rows, 4), "f") for rows in (1, 2, 3)]
ws = opreg.Workspace({"x": xs[0], "w": xs[1], "h": xs[1], "lr": np.float32([-0.1])})
net = core.Net("step")
y, _ = net.Dropout(net.MatMul(["x", "w"], trans_b=1), ["y", "mask"], is_test=0)
net.Adagrad(["w", "h", net.AddGradientOperators([y])["w"], "lr"], ["w", "h"])
created = ws.create_net(net)


def reshaping(count):
    for i in range(count):
        ws["x"] = xs[i % 3]
        created.run()
        ws["y"]


def creating(count):
    for _ in range(count):
        ws.create_net(net, overwrite=True).run()


def sharing(count):
    for _ in range(count):
        ws.share("z", np.from_dlpack(ws.tensor("w")))


def refusing(count):
    ws["x"] = 1
    for _ in range(count):
        with contextlib.suppress(opreg.Error):
            created.run()


def leaking(count):
    for _ in range(count):
        libc.malloc(1)


loop, steps = {
    "training": (created.run, 1_000_000),
    "reshaping": (reshaping, 20_000),
    "creating": (creating, 5_000),
    "sharing": (sharing, 50_000),
    "refusing": (refusing, 10_000),
    "leaking": (leaking, 5_000),
}[sys.argv[1]]
loop(steps // 10)
before = bytes_in_use()
loop(steps)
print(bytes_in_use() - before)
