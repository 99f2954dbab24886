"""Locally connected layers on the CPU, forward plus backward, beside PyTorch on the same cores."""

import tracemalloc
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.local_shapes import (
    FORMS,
    SHAPES,
    check_step,
    our_step,
    peer_step,
    tensors,
    unfold_bmm,
)
from benchmarks.timing import Row, wall_time
from workbench.runtime.cpu import thread_count


def run() -> Iterator[Row]:
    torch.set_num_threads(thread_count())
    for shape in SHAPES:
        arrays = tensors(shape, "cpu")
        check_step(shape, arrays, device="cpu")
        ours = partial(our_step, shape, *arrays, device="cpu")
        # On a CPU, bmm is slow on the layout of the first form.
        forms = [partial(unfold_bmm, form=form) for form in FORMS[1:]]
        peers = [partial(peer_step, shape, *arrays, form) for form in forms]
        repeats = 1 if arrays[1].numel() > 5e6 else 15  # the peer takes seconds on large layers
        times = [wall_time(call, repeats, warm_ups=0) for call in (ours, *peers)]

        tracemalloc.start()
        results = ours()
        scratch = tracemalloc.get_traced_memory()[1] - sum(each.nbytes for each in results)
        tracemalloc.stop()
        share = scratch / (arrays[0].nbytes + arrays[3].nbytes)
        note = f"scratch is {share:.1f} times input plus output"
        yield Row(str(shape), times[0], "unfold + bmm", min(times[1:]), note)
