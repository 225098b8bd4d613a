"""Whether the parts of a run are put together rightly: its loader, its adapters, its devices and its vocabulary."""

from collections.abc import Iterator

from plimsoll.plan.doctor.case import Case, Finding, Note
from plimsoll.plan.doctor.logs import Sign

_DISTRIBUTED = "DistributedSampler"
_WHOLE_DATASET = ("random", "sequential", "shuffle", "default")


def sampler(case: Case) -> Iterator[Finding | Note]:
    same, name = case.log.same_examples, (case.facts.sampler or "").lower()
    is_distributed = "distributed" in name
    if same is None:
        if is_distributed or case.facts.world_size == 1:
            return
        case.need("sampler", "world_size")
        if case.data_ranks() == 1 or not any(kind in name for kind in _WHOLE_DATASET):
            return
    # The ranks that share one copy of the model are meant to share its batch.
    elif case.facts.model_split > 1 and is_distributed:
        return
    drawn = f"ranks {same[0]} and {same[1]} both drew [{same[2]}]" if same else ""
    yield Finding(
        "DUPLICATE_DATA_NO_DISTRIBUTED_SAMPLER",
        "; ".join(filter(None, [case.says("sampler", "world_size"), drawn])),
        "every rank draws from the whole dataset, so an epoch trains on each example once for each rank",
        {} if is_distributed else {"sampler": _DISTRIBUTED},
        advice="Check that the loader uses the sampler, and with its own rank." if is_distributed else "",
    )


def forked_workers(case: Case) -> Iterator[Finding | Note]:
    facts = case.facts
    # Fork is Python's default on Linux.
    forks = (facts.dataloader_multiprocessing_context or "fork").lower() == "fork"
    if not forks or facts.dataloader_num_workers == 0:
        return
    if Sign.CUDA_IN_A_FORK in case.log.signs or case.need("dataset_initialises_cuda")[0]:
        fields = case.says("dataloader_num_workers", "dataloader_multiprocessing_context", "dataset_initialises_cuda")
        yield Finding(
            "DATALOADER_FORK_WITH_CUDA",
            (fields + case.quoting(Sign.CUDA_IN_A_FORK)).removeprefix("; "),
            "a forked worker inherits CUDA's locks and not the threads that hold them, so it fails or waits for ever",
            {"dataloader_multiprocessing_context": "spawn"},
        )


def adapters(case: Case) -> Iterator[Finding | Note]:
    facts = case.facts
    if Sign.NOTHING_TRAINABLE not in case.log.signs and (
        not facts.uses_adapters or facts.base_model_frozen is False or case.need("adapter_requires_grad")[0]
    ):
        return
    fields = case.says("adapter_requires_grad", "base_model_frozen")
    yield Finding(
        "ADAPTERS_FROZEN_ZERO_TRAINABLE",
        (fields + case.quoting(Sign.NOTHING_TRAINABLE)).removeprefix("; "),
        "with the base model and the adapters both frozen, 0 parameters are trained, and the loss cannot move",
        {"adapter_requires_grad": True},
    )


def devices(case: Case) -> Iterator[Finding | Note]:
    facts = case.facts
    if Sign.MIXED_DEVICES in case.log.signs and not (facts.model_device and facts.loss_device):
        evidence = case.quoting(Sign.MIXED_DEVICES).removeprefix("; ")
        fix = {"loss_device": facts.model_device} if facts.model_device else {}
        advice = "Move the labels, and any weights of the loss, to the device of the logits."
        yield Finding("DEVICE_MISMATCH_LOSS", evidence, "an operation takes tensors of one device", fix, advice=advice)
        return
    model, loss = case.need("model_device", "loss_device")
    if not _may_be_same_device(model, loss) or (model != loss and Sign.MIXED_DEVICES in case.log.signs):
        evidence = case.says("model_device", "loss_device") + case.quoting(Sign.MIXED_DEVICES)
        yield Finding(
            "DEVICE_MISMATCH_LOSS", evidence, "an operation takes tensors of one device", {"loss_device": model}
        )


def _may_be_same_device(*names: str) -> bool:
    """A bare `cuda` is the current GPU, whichever that is."""
    kinds, _, indices = zip(*(name.lower().partition(":") for name in names), strict=True)
    return len(set(kinds)) == 1 and len(set(indices) - {""}) <= 1


def vocabulary(case: Case) -> Iterator[Finding | Note]:
    rows, tokens = case.need("embedding_vocab_size", "tokenizer_vocab_size")
    if rows > tokens:
        yield Note(f"The embedding has {rows - tokens:,} rows to spare, which does no harm.")
    elif rows < tokens:
        yield Finding(
            "EMBEDDING_VOCAB_MISMATCH",
            case.says("embedding_vocab_size", "tokenizer_vocab_size"),
            f"the {tokens - rows:,} token ids from {rows:,} up have no row",
            {"embedding_vocab_size": tokens},
        )
