"""Whether a session's host memory can hold a run, which is better learnt before the queue and the quota."""

import logging
from dataclasses import replace

from plimsoll.config.resolve import with_defaults
from plimsoll.config.settings import Settings
from plimsoll.errors import InputError
from plimsoll.kaggle.job import GPUS
from plimsoll.plan.gpus import T4
from plimsoll.plan.host import Host

log = logging.getLogger(__name__)


def require_room_in_a_session(given: Settings) -> None:
    # Nothing else takes much, and the count needs torch.
    if not (given.model or given.offload):
        return
    from plimsoll.preflight.dry_run import outline
    from plimsoll.training.probe.memory_use import size_of
    from plimsoll.training.warmstart import shaped_by_earlier_model

    ranks = given.nproc or GPUS
    # A plan may name no data.
    given = Settings.model_validate(given.given() | {"dry_run": True})
    try:
        settings = with_defaults(shaped_by_earlier_model(given), ranks)
        # Adapters are small, and building them would need peft on this machine.
        size = size_of(outline(settings.model_copy(update={"lora_rank": None}))[1])
    except InputError as error:
        log.warning("Only a session can check the run's host memory, since this fails here: %s", error.cause)
        return
    host = Host("a Kaggle session", GPUS * T4.host_bytes, ranks, ranks, T4.memory_bytes)
    precision = settings.precision if settings.precision == "fp32" else "fp16"
    host.require_room(settings, replace(size, n_trained=0) if settings.lora_rank else size, precision)
