"""Runs that are there to be killed. They are forked from one warm process, so each starts in well under a second."""

import itertools
import multiprocessing
import os
import signal

import torch

from support.runs import train, without_reports

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["plimsoll.training.job", "transformers.models.llama.modeling_llama", "torch._dynamo"])


def start_victim(out, kill_at_sync=None, **settings):
    process = _CONTEXT.Process(target=_train, args=(dict(os.environ), out, kill_at_sync, settings), daemon=True)
    process.start()
    return process


def _train(environment, out, kill_at_sync, settings):
    os.environ.update(environment)
    torch.set_num_threads(1)
    calls, fsync = itertools.count(), os.fsync
    os.fsync = lambda file: signal.raise_signal(signal.SIGKILL) if next(calls) == kill_at_sync else fsync(file)
    with without_reports():
        train(out, **settings)
