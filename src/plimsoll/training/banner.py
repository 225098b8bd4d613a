"""The lines that say, before step 1, what is about to run. They show every default that was chosen."""

import logging
from pathlib import Path

import torch

from plimsoll.checkpoint.state import Checkpoint
from plimsoll.config.settings import PREFERENCES, WITH_A_REFERENCE, Settings
from plimsoll.config.units import counted, format_duration, format_size
from plimsoll.console import announce
from plimsoll.data.encoding.choice import template_in_words
from plimsoll.data.sampling.steps import Feed, Steps
from plimsoll.engine.base import Engine
from plimsoll.memory.execution import Execution, Recomputation
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.families import family_of
from plimsoll.model.freezing import frozen_in_words
from plimsoll.model.network import Kernel, Network, obstacles
from plimsoll.model.ops.mixers import missing_packages
from plimsoll.model.teacher import Teacher, TeacherBlueprint, goes_flat, teacher_of
from plimsoll.model.towers import other_towers
from plimsoll.plan.doctor.configs import config_of_run
from plimsoll.plan.doctor.diagnosis import diagnose
from plimsoll.plan.doctor.symptoms import Symptoms
from plimsoll.plan.objectives import sample_noun
from plimsoll.plan.schedule import Schedule
from plimsoll.training.measures import measures
from plimsoll.training.order import CostOrder, Rung
from plimsoll.training.spec import RunSpec

log = logging.getLogger(__name__)

_CAPABILITIES = (
    Kernel.FUSED_LOSS,
    Kernel.FLAT_ATTENTION,
    Kernel.MIXER_KERNELS,
    Kernel.SHARED_PROMPTS,
    Kernel.FUSED_LAYERS,
    Kernel.COMPILED_BLOCKS,
)
_FLAT = (Kernel.FLAT_ATTENTION, Kernel.MIXER_KERNELS)
_LOSSES = {
    "lm": "next-token cross-entropy",
    "dpo": "the sigmoid loss",
    "ipo": "the squared loss, per token",
    "simpo": "per token, with no reference",
    "orpo": "cross-entropy and the odds ratio, with no reference",
    "kto": "with a baseline over each step",
    "distill": "the KL divergence from a teacher, and cross-entropy",
}


def announce_origin(folder: Path, stored: Checkpoint | None) -> None:
    if stored is None:
        announce("Run", f"{folder}, from the start")
    else:
        announce("Run", f"{folder}, resuming at step {stored.records.cursor.step:,} from {stored.files.folder}")


def announce_model(settings: Settings, blueprint: Blueprint) -> None:
    name = settings.model or (
        f"{'continued' if settings.continue_from else 'new'}, "
        f"{counted(settings.layers or 0, 'layer')}, width {settings.hidden}, "
        f"{counted(settings.heads or 0, 'head')} ({settings.kv_heads} KV), FFN {settings.ffn}"
    )
    if settings.head_rank:
        name += f", ALiBi at rank {settings.head_rank}"
    announce("Model", f"{name}: {blueprint.n_params:,} parameters")
    if towers := [tower.rpartition(".")[2] for tower in other_towers(blueprint.skeleton)]:
        share = "only its text tower trains" if family_of(blueprint.skeleton) is None else "those are its text tower's"
        announce("", f"{share}; the rest is exported as it is: {', '.join(towers)}")
    if blueprint.frozen:
        _announce_frozen(blueprint)
    if lora := blueprint.lora:
        trained = f"{lora.described(blueprint.skeleton)}: {blueprint.n_stored:,} train"
        rounded = blueprint.n_in_4bit(lora.four_bit)
        announce("LoRA", trained + f", and {rounded:,} are in 4 bits" * bool(rounded))


def announce_teacher(settings: Settings, teacher: TeacherBlueprint) -> None:
    rounded = f", of which {teacher.n_in_4bit:,} are in 4 bits" * bool(teacher.n_in_4bit)
    announce("Teacher", f"{settings.teacher}: {teacher.model.n_params:,} parameters{rounded}, whole on each rank")
    kl = f"{settings.distill_weight:g} x KL at a temperature of {settings.temperature:g}"
    announce("", f"the loss is {kl}, and {1 - (settings.distill_weight or 0):g} x the cross-entropy")


def _announce_frozen(blueprint: Blueprint) -> None:
    model, trained = blueprint.skeleton, blueprint.n_trained
    share = f"{trained:,} parameters train, {trained / blueprint.n_params:.1%} of all"
    announce("Frozen", f"{frozen_in_words(model, blueprint.frozen)}: {share}")
    has_grown = blueprint.embedding_rows > blueprint.config.get_text_config().vocab_size
    if has_grown and not model.get_input_embeddings().weight.requires_grad:
        log.warning("The embeddings are frozen, so the rows of the tokens that are new to the model will not train.")


def announce_objective(settings: Settings) -> None:
    parts = [f"{settings.objective}: {_LOSSES[settings.objective]}"]
    parts += [f"beta {settings.beta:g}"] if settings.beta is not None else []
    parts += [f"gamma {settings.simpo_gamma:g}"] if settings.simpo_gamma is not None else []
    parts += (
        ["weights {:g} for good rows and {:g} for bad".format(*settings.kto_weights)] if settings.kto_weights else []
    )
    if settings.objective in WITH_A_REFERENCE:
        parts.append(f"against {settings.ref_model or 'the model as the run began'}")
    parts += ["no dropout"] * (settings.objective in PREFERENCES)
    announce("Objective", ", ".join(parts))


def announce_optimizer(settings: Settings, schedule: Schedule | None) -> None:
    clipping = f"clipping at {settings.max_grad_norm:g}" if settings.max_grad_norm else "no clipping"
    betas = f"betas {settings.betas[0]:g},{settings.betas[1]:g}"
    announce("Optimizer", f"{settings.optim}, {betas}, weight decay {settings.weight_decay:g}, {clipping}")
    if settings.balance_weight:
        announce("", f"the experts' balancing loss, at a weight of {settings.balance_weight:g}")
    announce("Schedule", schedule or f"{settings.schedule} with peak {settings.lr:g}")


def announce_run(spec: RunSpec) -> None:
    settings, data, steps, schedule = spec.settings, spec.data, spec.data.steps, spec.schedule
    announce_model(settings, spec.blueprint)
    if spec.blueprint.lora and (ids := spec.blueprint.lora.tokens):
        some = ", ".join(spec.tokenizer.convert_ids_to_tokens(ids[:8])) + f" and {len(ids) - 8:,} more" * (len(ids) > 8)
        announce("", f"with the rows of {some}: new, or never trained in the base")
    if spec.teacher:
        announce_teacher(settings, spec.teacher)
    announce("Tokenizer", f"{settings.tokenizer}: {len(spec.tokenizer):,} tokens")
    announce("Data", f"{data.summary} (--seq-len {settings.seq_len})" + f"; {data.held_out}" * bool(data.held_out))
    for source in data.sources:
        announce("", source)
    if data.prompts.kind == "chat":
        announce("Chats", f"{template_in_words(spec.tokenizer, settings.chat_template)}, saved with the model")
    if settings.auto_grow:
        lengths = ", ".join(f"{length:,}" for length in settings.grow_plan)
        announce("Growth", f"windows of {lengths} tokens, for {counted(settings.grow_every_steps or 0, 'step')} each")
    announce_objective(settings)
    size = _size_of_a_step(steps, sample_noun(settings.objective))
    announce("Length", f"{counted(schedule.total_steps, 'step')} of {size}, seed {settings.seed}")
    if settings.early_stop:
        announce("", f"or until it has not improved for {counted(settings.early_stop, 'validation')}")
    announce_optimizer(settings, schedule)


def _size_of_a_step(steps: Feed, noun: str) -> str:
    if not steps.batch_size:
        return f"up to {steps.batch_tokens:,} tokens"
    # No step spans two epochs.
    return counted(min(steps.batch_size, steps.corpus.size) if isinstance(steps, Steps) else steps.batch_size, noun)


def _announce_family(network: Network, device: torch.device, pads: bool = False) -> None:
    if (family := network.family) is None:
        kind = network.model.config.model_type
        announce("Family", f"{kind}, not a known one: its own forward, with full logits, on right-padded rows")
        return
    kernels = [kernel for kernel in _CAPABILITIES if kernel in network.kernels and not (pads and kernel in _FLAT)]
    used = ", ".join(kernel.value for kernel in kernels) or "its own forward"
    lacking = "".join(f"; without {kernel.value}: {why}" for kernel, why in obstacles(network.model).items())
    announce("Family", f"{family.name}: {used}{lacking}")
    if family.mixer and device.type == "cuda" and (missing := missing_packages(family.mixer)):
        log.warning(
            "Its convolutions and recurrences run in plain torch, which is slower and takes more memory. "
            "For their kernels: pip install %s",
            " ".join(missing),
        )


def _announce_teachers_kernels(teacher: Teacher) -> None:
    kernels, parts = teacher.network.kernels, teacher.network.fp32_parts
    head = "its head in chunks" if Kernel.FUSED_LOSS in kernels else "its own forward, with full logits"
    padding = "; it cannot take flat batches, so all are padded" * (not teacher.goes_flat)
    announce("", f"the teacher: {head}{padding}" + f"; in fp32: {parts}" * bool(parts.names))


def announce_execution(settings: Settings, engine: Engine) -> None:
    ranks = engine.ranks
    _announce_family(engine.network, ranks.device, pads=settings.batching == "pad" or not goes_flat(engine.network))
    if teacher := teacher_of(engine.network):
        _announce_teachers_kernels(teacher)
    where = f"{counted(ranks.world_size, 'rank')} on {ranks.device.type}"
    extras = ", offloaded" * engine.placement.offload
    announce("Execution", f"{engine.spec.name}, {where}, {engine.precision}, {engine.network.kernels}{extras}")
    cadence = f"{counted(settings.save_every_steps, 'step')} and " if settings.save_every_steps else ""
    if epochs := settings.save_every_epochs:
        cadence += "epoch and " if epochs == 1 else f"{epochs:g} epochs and "
    kept = f"keeping {settings.keep}" + " and the best" * settings.keep_best
    announce("Saving", f"every {cadence}{format_duration(settings.save_every_sec)}, {kept}")
    if settings.hub_repo:
        cadence = f"every {counted(settings.push_every_steps, 'step')}" if settings.push_every_steps else "every save"
        announce("Pushing", f"to {settings.hub_repo} {cadence}, keeping {settings.hub_keep or settings.keep}")
    elif settings.push_every_steps or settings.hub_keep:
        announce("Pushing", "nowhere, because there is no --hub-repo")


def announce_measures(order: CostOrder, execution: Execution, cheapest_bytes: int | None) -> None:
    if taken := measures(order, execution):
        announce("Memory", f"{_reason(order, execution, cheapest_bytes)}. The costs are estimates:")
        for what, cost in taken:
            announce("", f"{what}: {cost}")


def _reason(order: CostOrder, execution: Execution, cheapest_bytes: int | None) -> str:
    if cheapest_bytes is not None:
        need = f"at least {format_size(cheapest_bytes)}, and {format_size(order.allowed)} is allowed"
        noun = "sample" if order.workload.sides == 1 else "pair's side"
        return f"without the following, a {noun} of {order.workload.longest:,} tokens would need {need}"
    if order.position(execution):
        return "the run has needed the following before, and keeps it"
    if order.host_holds(Rung(order.placements[0], Recomputation())):
        return "the following comes from the flags"
    return "without the following, the host could not hold a copy of the model for each rank"


def advise(settings: Settings) -> None:
    """Warnings only: whoever asks for a high rate may know why."""
    diagnosis = diagnose(config_of_run(settings.model_dump(mode="json"), {}), Symptoms())
    for note in diagnosis.notes:
        if note.is_warning:
            log.warning("%s", note.text)
