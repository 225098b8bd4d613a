"""Putting a case to every rule, and saying what they found."""

from dataclasses import dataclass, field, replace

from plimsoll.plan.doctor import memory_rules, plan_rules, preference_rules, training_rules
from plimsoll.plan.doctor.case import Case, Finding, Note, Rule, UnknownFactsError, show
from plimsoll.plan.doctor.configs import TrainerConfig
from plimsoll.plan.doctor.facts import PLIMSOLL
from plimsoll.plan.doctor.symptoms import Symptoms

# In this order, because a rule builds on the fixes of those before it.
_RULES: dict[str, Rule] = {
    "memory": memory_rules.batch_fits,
    "recovered OOMs": memory_rules.recovered_ooms,
    "the sampler": training_rules.sampler,
    "the effective batch and the steps": plan_rules.effective_batch,
    "the rate at a step": plan_rules.rate_at_step,
    "the planned time": plan_rules.training_time,
    "the checkpoints' disk": plan_rules.checkpoint_retention,
    "the shards": plan_rules.shard_per_rank,
    "the learning rate": training_rules.learning_rate,
    "a loss that stays at ln 2": preference_rules.stuck_loss,
    "the chosen replies": preference_rules.collapse,
    "the validation loss": preference_rules.rising_validation,
    "clipping": training_rules.clipping,
    "bf16 support": training_rules.precision,
    "loss scaling": training_rules.loss_scaling,
    "the loader's workers": training_rules.forked_workers,
    "the adapters": training_rules.adapters,
    "the devices": training_rules.devices,
    "the vocabulary": training_rules.vocabulary,
}
# Plimsoll's trainer measures, derives or checks the rest itself, so a fact that they lack leaves no doubt.
_OPEN_IN_PLIMSOLL = (training_rules.learning_rate, training_rules.clipping)


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    """With their fixes in the config's own fields."""
    notes: list[Note] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, object]:
        return {
            "diagnosis": [finding.code for finding in self.findings],
            "fix": {name: value for finding in self.findings for name, value in finding.fix.items()},
            "work": {name: value for finding in self.findings for name, value in finding.work.items()},
        }


def diagnose(config: TrainerConfig, log: Symptoms) -> Diagnosis:
    diagnosis = Diagnosis(notes=[Note(remark) for remark in config.remarks])
    case = Case(config, log, mended=config.facts)
    for topic, rule in _RULES.items():
        try:
            for result in rule(case):
                if isinstance(result, Note):
                    diagnosis.notes.append(result)
                    continue
                fix = {fact: value for fact, value in result.fix.items() if value != getattr(case.mended, fact)}
                diagnosis.findings.append(replace(result, fix=config.in_own_fields(fix)))
                case = replace(case, mended=case.mended.model_copy(update=fix))
        except UnknownFactsError as error:
            if config.dialect is not PLIMSOLL or rule in _OPEN_IN_PLIMSOLL:
                diagnosis.unchecked.append(f"{topic}: needs {', '.join(error.args)}")
    return diagnosis


def remedy(finding: Finding) -> str:
    fields = ", ".join(f"{name} = {show(value)}" for name, value in finding.fix.items())
    return f"{fields}. {finding.advice}" if fields and finding.advice else fields or finding.advice
