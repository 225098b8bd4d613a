"""Preference tuning against TRL's, on the CPU in fp32. It needs `pip install trl`.

    python probes/against_trl.py agree
    python probes/against_trl.py race alpaca.json [--lora-rank 16] [--earlier-rounds 2]

`agree` takes three steps of SGD with each objective, on a tiny model, and compares losses, gradient norms and weights.
`race` times DPO on SmolLM2-135M, for one pass over the same pairs, with the reference's forwards and without loading,
probing or saving. A setting of TRL's is MICRO_BATCH[:precompute][:checkpointing]. Each run is a process of its own with
one thread, and the clock is its CPU time, which other programs disturb least.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from measuring import alpaca_pairs, print_table, run, use_test_support, write_jsonl

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
QUIET = {"save_strategy": "no", "report_to": "none", "use_cpu": True, "bf16": False, "disable_tqdm": True}
PAIRS, BATCH_SIZE, LONGEST_REPLY = 16, 8, 500


def trl_trainer(objective: str, model, rows: list[dict], **options):
    from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    trainer, config, own = {
        "dpo": (DPOTrainer, DPOConfig, {}),
        "ipo": (DPOTrainer, DPOConfig, {"loss_type": ["ipo"]}),
        "simpo": (CPOTrainer, CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0.0}),
        "orpo": (ORPOTrainer, ORPOConfig, {}),
        "kto": (KTOTrainer, KTOConfig, {}),
    }[objective]
    tokenizer, adapter = AutoTokenizer.from_pretrained(model.name_or_path), options.pop("peft_config", None)
    tokenizer.pad_token = tokenizer.eos_token
    args = config("trl", **QUIET | own | options)
    return trainer(
        model, args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, peft_config=adapter
    )


def agreement(objective: str) -> list[str]:
    from support.models import tiny_model
    from support.preferences import BETA, GAMMA, KTO_WEIGHTS, preference_rows, preference_run
    from support.runs import train

    rows, model = preference_rows(objective), AutoModelForCausalLM.from_pretrained("base")
    # Where TRL's loss depends on the micro-batch, that is the one for which it is Plimsoll's.
    micro_batch = 1 if objective == "orpo" else len(rows)
    options = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": len(rows) // micro_batch}
    options |= {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_steps": 3}
    own = {"simpo": {"simpo_gamma": GAMMA}, "kto": {"desirable_weight": 1.0, "undesirable_weight": KTO_WEIGHTS[1]}}
    trainer = trl_trainer(objective, model, rows, beta=BETA, logging_steps=1, **options | own.get(objective, {}))
    trainer.train()
    if objective == "kto":
        # TRL shuffles the rows before it gives each the reply of the one before.
        places = {row["prompt"]: place for place, row in enumerate(trainer.train_dataset)}
        write_jsonl("kto.jsonl", sorted(rows, key=lambda row: places[row["prompt"]]))
    ours = train(objective, **preference_run(objective, micro_tokens=30))
    steps = list(zip(ours, trainer.state.log_history, strict=False))
    errors = [max(abs(one[name] / other[name] - 1) for one, other in steps) for name in ("loss", "grad_norm")]
    trained = AutoModelForCausalLM.from_pretrained(f"{objective}/final")
    first, mine, theirs = (torch.nn.utils.parameters_to_vector(m.parameters()) for m in (tiny_model(), trained, model))
    return [objective, *(f"{each:.0e}" for each in (*errors, (mine - theirs).norm() / (theirs - first).norm()))]


def agree() -> None:
    use_test_support()
    from support.models import save_model

    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        save_model("base")
        rows = [agreement(objective) for objective in ("dpo", "ipo", "simpo", "orpo", "kto")]
    print_table(["Relative difference", "Loss", "Gradient norm", "Change of the weights"], rows)


def time_plimsoll(pairs: list[dict], setting: str, lora_rank: int | None) -> None:
    import plimsoll
    from plimsoll.training import step_zero, trainer

    ticks, computing = [], step_zero.computing
    step_zero.computing = lambda *arguments: ticks.append(time.process_time()) or computing(*arguments)

    def note(phase: str, step, _) -> None:
        if phase == "updated" and step.number == PAIRS // BATCH_SIZE:
            report(time.process_time() - ticks[0])

    trainer.hooks.append(note)
    limit = setting.partition(":")[2] or None
    write_jsonl("pairs.jsonl", pairs)
    plimsoll.train(
        model=SMOLLM2, data="pairs.jsonl", batch_size=BATCH_SIZE, lora_rank=lora_rank, memory_limit=limit, out="run"
    )


def time_trl(pairs: list[dict], setting: str, lora_rank: int | None) -> None:
    from peft import LoraConfig
    from trl import DPOTrainer

    micro_batch, *switches = setting.split(":")
    model, spent = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32), []
    # Plimsoll's probe warms its kernels before its clock starts, so this gets the same favour.
    model(torch.ones(1, 16, dtype=torch.int64)).logits.sum().backward()
    model.zero_grad()
    precompute = DPOTrainer._precompute_ref_logps

    def timed(*arguments):
        started, result = time.process_time(), precompute(*arguments)
        spent.append(time.process_time() - started)
        return result

    class Stopwatch(TrainerCallback):
        def on_train_begin(self, *_, **__) -> None:
            spent.append(-time.process_time())

        def on_train_end(self, *_, **__) -> None:
            report(sum(spent) + time.process_time())

    DPOTrainer._precompute_ref_logps = timed
    trainer = trl_trainer(
        "dpo",
        model,
        pairs,
        num_train_epochs=1,
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=BATCH_SIZE // int(micro_batch),
        precompute_ref_log_probs="precompute" in switches,
        gradient_checkpointing="checkpointing" in switches,
        peft_config=lora_rank and LoraConfig(r=lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.add_callback(Stopwatch())
    trainer.train()


def report(seconds: float) -> None:
    """And leave, so that no save adds to the peak."""
    print("\n" + json.dumps({"seconds": seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}))
    sys.exit()


def race(args: argparse.Namespace) -> None:
    results = {}
    for setting in args.settings:
        lines = run([sys.executable, *sys.argv, "--only", setting], {"OMP_NUM_THREADS": "1"}).splitlines()
        results[setting] = json.loads(next(line for line in lines if line.startswith('{"seconds"')))
        print(setting, results[setting], flush=True)
    ours = results[args.settings[0]]
    rows = [
        [name, f"{each['seconds']:.1f}", f"{each['seconds'] / ours['seconds']:.2f}", f"{each['peak'] / 1024:,.0f}"]
        for name, each in results.items()
    ]
    print_table(["", "Seconds", "Over the first", "Peak, MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["agree", "race"])
    parser.add_argument("alpaca", type=Path, nargs="?")
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--earlier-rounds", type=int, default=0, help="other rows that each prompt begins with")
    parser.add_argument(
        "--settings",
        nargs="+",
        default=["plimsoll", "1:precompute", "2:precompute", "8:checkpointing"],
        help="TRL's, and plimsoll[:MEMORY_LIMIT]",
    )
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job == "agree":
        agree()
    elif args.only is None:
        race(args)
    else:
        pairs = alpaca_pairs(args.alpaca, LONGEST_REPLY, args.earlier_rounds)[:PAIRS]
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            (time_plimsoll if args.only.startswith("plimsoll") else time_trl)(pairs, args.only, args.lora_rank)


if __name__ == "__main__":
    main()
