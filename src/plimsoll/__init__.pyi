# Made by docs/generate_settings.py, for editors. Edit the schemas and api.py, not this file.
# ruff: noqa: E501
# fmt: off

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from plimsoll.errors import CheckpointError, DivergedError, DoesNotFitError, InputError, PlimsollError
from plimsoll.preflight.preview import Preview
from plimsoll.training.result import TrainResult
from plimsoll.version import __version__

__all__ = ['CheckpointError', 'DivergedError', 'DoesNotFitError', 'InputError', 'PlimsollError', 'TrainResult', '__version__', 'evaluate', 'export', 'generate', 'preview', 'train']

def evaluate(
    run: str | PathLike[str],
    *,
    trust_remote_code: bool = False,
    step: int | None = None,
    precision: Literal['auto', 'fp32', 'bf16', 'fp16', 'fp8'] = 'auto',
    fp8_fallback: bool = False,
    tasks: Sequence[str] | str | PathLike[str] = (),
    include_path: str | PathLike[str] | None = None,
    num_fewshot: int | None = None,
    chat: bool = False,
    data: str | Iterable[Any] | PathLike[str] = (),
    data_config: str | None = None,
    data_split: str | None = None,
    encoding: str = 'utf-8',
    text_field: str | None = None,
    prompt_field: str | None = None,
    response_field: str | None = None,
    skip_broken_rows: bool = False,
    pack: bool | None = None,
    seq_len: int | float | str | None = None,
    limit: int | float | str | None = None,
    batch_size: int | float | str | None = None,
    out: str | PathLike[str] = 'evals',
    hub_repo: str | None = None,
    public: bool = False,
) -> dict[str, dict[str, float | None]]:
    """Run lm-eval's tasks, and measure perplexity on `data`, which may be rows. Gives each task's metrics by name.

    Args:
        run: What `train` returned, a run's folder, a checkpoint, a folder that transformers loads, or a Hub repo.
        trust_remote_code: Run Python code that comes with the model.
        step: Of a run, the checkpoint to use. Default: its newest, or under --keep-best its best.
        precision: auto is bf16 on a GPU that has it, fp16 on an older one, and fp32 on a CPU.
        fp8_fallback: Where the GPU has no FP8, go on in the best precision there is.
        tasks: lm-eval's tasks, groups or tags, or files that define one. Without --data, the default is arc_easy,
            arc_challenge, hellaswag, piqa, winogrande, lambada_openai.
        include_path: A folder of further tasks for lm-eval.
        num_fewshot: Solved examples first. Default: the task's own.
        chat: Put each task's questions through the model's chat template.
        data: Measure perplexity on this, read as `plimsoll train` reads its data.
        data_config: The config of a data set.
        data_split: The split of a data set or a folder.
        encoding: That of the data's text files, such as cp1252.
        text_field: The field that holds the text.
        prompt_field: The field that holds the prompt.
        response_field: The field that holds the reply.
        skip_broken_rows: Leave out and count the rows that cannot be read.
        pack: Join documents and cut them into windows. Default: as the run did, or else for plain text.
        seq_len: The longest context. Default: the run's for perplexity, the model's for tasks.
        limit: Use only the first N examples of each.
        batch_size: Is halved after an OOM. Default: 32 on a GPU, and 4 on a CPU.
        out: Where results are saved, and found again.
        hub_repo: Push each result there as it ends, and skip what is there already.
        public: Allow --hub-repo to be public, and create it so.
    """

def export(
    run: str | PathLike[str],
    out: str | PathLike[str],
    *,
    step: int | None = None,
    merge: bool = False,
    dtype: Literal['auto', 'fp32', 'bf16', 'fp16'] = 'auto',
    gguf_type: Literal['f16', 'bf16', 'f32', 'q8_0', 'q4_k_m', 'q4_k_s', 'q4_0', 'q4_1'] | None = None,
    check: bool = True,
    trust_remote_code: bool = False,
) -> Path:
    """Write a model as a transformers folder, or as GGUF, and check it. Gives its path.

    Args:
        run: What `train` returned, a run's folder, a checkpoint, a folder that transformers loads, or a Hub repo.
        out: A new folder, or a file called NAME.gguf.
        step: Of a run, the checkpoint to use. Default: its newest, or under --keep-best its best.
        merge: Merge a LoRA adapter into its base. GGUF always does.
        dtype: Of the weights. auto is the base model's own, and fp32 for an adapter or a new model.
        gguf_type: How a GGUF file stores matrices. Default: f16. The 4-bit types need llama-quantize.
        check: Load the export, and compare it with what the model computed in training.
        trust_remote_code: Run Python code that comes with the model.
    """

def generate(
    run: str | PathLike[str],
    prompt: str | Sequence[Mapping[str, Any]],
    *,
    trust_remote_code: bool = False,
    step: int | None = None,
    precision: Literal['auto', 'fp32', 'bf16', 'fp16', 'fp8'] = 'auto',
    fp8_fallback: bool = False,
    system: str | None = None,
    tools: str | Sequence[Mapping[str, Any] | str] | PathLike[str] | None = None,
    max_new_tokens: int | float | str = 256,
    greedy: bool = False,
    temperature: float = 0.8,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    penalty_last_n: int = 0,
    no_repeat_ngram_size: int = 0,
    seed: int | None = None,
    raw: bool = False,
    preset: str | None = None,
    mode: Literal['ar'] = 'ar',
) -> str:
    """The model's continuation of a prompt, which is formatted as in training. Each call loads the model.

    Args:
        run: What `train` returned, a run's folder, a checkpoint, a folder that transformers loads, or a Hub repo.
        prompt: A text, or the messages of a conversation, each a dict with a `role` and a `content`.
        trust_remote_code: Run Python code that comes with the model.
        step: Of a run, the checkpoint to use. Default: its newest, or under --keep-best its best.
        precision: auto is bf16 on a GPU that has it, fp16 on an older one, and fp32 on a CPU.
        fp8_fallback: Where the GPU has no FP8, go on in the best precision there is.
        system: A system message. Default: the run's --system.
        tools: The tools that the model may call: a JSON file with a list of definitions.
        max_new_tokens: Stop after so many tokens, if no EOS comes first.
        greedy: Always take the likeliest token. The penalties still apply.
        temperature: Divides the logits. 0 is --greedy.
        top_k: Sample from the K likeliest tokens. 0 is all.
        top_p: Sample from the fewest tokens whose probabilities add up to P.
        min_p: Leave out tokens less than P times as likely as the likeliest.
        repetition_penalty: Scales down the logit of a token seen before.
        presence_penalty: Is taken once from the logit of a token seen before.
        frequency_penalty: Is taken from a token's logit for each occurrence.
        penalty_last_n: The three penalties see the last N tokens, the prompt's included. 0 is all.
        no_repeat_ngram_size: No run of N tokens may occur twice. 0 allows any.
        seed: Makes sampling repeatable. Default: new every time.
        raw: Continue the prompt as plain text, whatever the model was trained on.
        preset: Refuse a model that has another shape than this.
        mode: Autoregressive decoding, which is the only kind.
    """

def preview(
    config: str | PathLike[str] | None = None,
    *,
    samples: int = 3,
    rows: int = 10000,
    model: str | PathLike[str] | None = None,
    preset: Literal['tiny', 'ounce100m', 'small', 'smallx2', 'base'] | None = None,
    layers: int | float | str | None = None,
    hidden: int | float | str | None = None,
    heads: int | float | str | None = None,
    kv_heads: int | float | str | None = None,
    ffn: int | float | str | None = None,
    head_rank: int | float | str | None = None,
    warmstart_from: str | PathLike[str] | None = None,
    x2: bool | None = None,
    continue_from: str | PathLike[str] | None = None,
    freeze: Sequence[str] | str | None = None,
    tokenizer: str | PathLike[str] | None = None,
    add_tokens: Sequence[str] | str | None = None,
    attn: Literal['auto', 'sdpa', 'eager', 'flash_attention_2'] | None = None,
    trust_remote_code: bool | None = None,
    data: str | Iterable[Any] | PathLike[str] | None = None,
    data_weights: Sequence[float] | str | None = None,
    max_rows: int | float | str | None = None,
    data_config: str | None = None,
    data_split: str | None = None,
    data_revision: str | None = None,
    encoding: str | None = None,
    streaming: bool | None = None,
    skip_broken_rows: bool | None = None,
    val_data: str | Iterable[Any] | PathLike[str] | None = None,
    val_frac: float | None = None,
    val_every: int | float | str | None = None,
    seq_len: int | float | str | None = None,
    text_field: str | None = None,
    prompt_field: str | None = None,
    response_field: str | None = None,
    pack: bool | None = None,
    cross_document: bool | None = None,
    batching: Literal['auto', 'flat', 'pad'] | None = None,
    data_seed: int | None = None,
    cache_dir: str | PathLike[str] | None = None,
    chat_template: str | PathLike[str] | None = None,
    template_args: Mapping[str, Any] | str | None = None,
    system: str | None = None,
    train_on: Literal['replies', 'last', 'all'] | None = None,
    objective: Literal['auto', 'lm', 'dpo', 'ipo', 'simpo', 'orpo', 'kto', 'distill'] | None = None,
    beta: float | None = None,
    ref_model: str | PathLike[str] | None = None,
    simpo_gamma: float | None = None,
    kto_weights: Sequence[float] | str | None = None,
    teacher: str | PathLike[str] | None = None,
    teacher_in_4bit: bool | None = None,
    distill_weight: float | None = None,
    temperature: float | None = None,
    lora_rank: int | float | str | None = None,
    lora_alpha: float | None = None,
    lora_targets: Sequence[str] | str | None = None,
    lora_also: Sequence[Literal['embeddings', 'head']] | str | None = None,
    lora_dropout: float | None = None,
    load_in_4bit: bool | None = None,
    auto_grow: bool | None = None,
    grow_plan: Sequence[int | float | str] | str | None = None,
    grow_every_steps: int | float | str | None = None,
    halve_on_oom: bool | None = None,
    batch_size: int | float | str | None = None,
    batch_tokens: int | float | str | None = None,
    micro_batch: int | float | str | None = None,
    accum: int | float | str | None = None,
    micro_tokens: int | float | str | None = None,
    memory_limit: int | float | str | None = None,
    headroom: float | None = None,
    grad_ckpt: bool | None = None,
    probe_only: bool | None = None,
    max_steps: int | float | str | None = None,
    tokens: int | float | str | None = None,
    epochs: float | None = None,
    early_stop: int | float | str | None = None,
    stop_after_steps: int | float | str | None = None,
    max_time: int | float | str | None = None,
    optim: Literal['adamw', 'muon', 'adafactor', 'sgd', 'adamw_8bit', 'adamw_bf16'] | None = None,
    lr: float | None = None,
    min_lr: float | None = None,
    betas: Sequence[float] | str | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
    max_grad_norm: float | None = None,
    balance_weight: float | None = None,
    schedule: Literal['wsd', 'cosine', 'linear', 'constant'] | None = None,
    warmup_frac: float | None = None,
    warmup_steps: int | float | str | None = None,
    decay_frac: float | None = None,
    seed: int | None = None,
    on_divergence: Literal['stop', 'rollback'] | None = None,
    divergence_patience: int | float | str | None = None,
    nproc: int | float | str | None = None,
    engine: Literal['auto', 'ddp', 'zero1', 'zero2', 'zero3', 'fsdp'] | None = None,
    offload: bool | None = None,
    precision: Literal['auto', 'fp32', 'bf16', 'fp16', 'fp8'] | None = None,
    fp8_fallback: bool | None = None,
    torch_compile: Literal['auto'] | bool | None = None,
    collective_timeout: int | float | str | None = None,
    dry_run: bool | None = None,
    out: str | PathLike[str] | None = None,
    resume: str | PathLike[str] | None = None,
    save_every_steps: int | float | str | None = None,
    save_every_epochs: float | None = None,
    save_every_sec: int | float | str | None = None,
    keep: int | float | str | None = None,
    keep_best: bool | None = None,
    milestone_steps: int | float | str | None = None,
    report_to: Sequence[Literal['tensorboard', 'wandb', 'trackio']] | str | None = None,
    sample_prompt: Sequence[str] | str | None = None,
    hub_repo: str | None = None,
    public: bool | None = None,
    push_every_steps: int | float | str | None = None,
    hub_keep: int | float | str | None = None,
    hub_verify: Literal['download', 'metadata'] | None = None,
    hub_patience: int | float | str | None = None,
    prune: bool | None = None,
    root: str | Iterable[Any] | PathLike[str] | None = None,
    source: str | Iterable[Any] | PathLike[str] | None = None,
    block: int | float | str | None = None,
    learning_rate: float | None = None,
    steps: int | float | str | None = None,
    target_tokens: int | float | str | None = None,
    save_dir: str | PathLike[str] | None = None,
    amp: bool | None = None,
    fp8_only: bool | None = None,
) -> Preview:
    """Print samples as the model will see them, and return them. It takes the settings of `train`.

    Args:
        config: A file of settings, in TOML, YAML or JSON. The keywords override it.
        samples: How many rows to show.
        rows: The most rows to measure.
        model: A transformers causal LM to fine-tune.
        preset: A new model of a named shape. With no model flags at all: tiny.
        layers: Layers of a new Llama-style model. Sizes that are left out are derived.
        hidden: Its hidden size.
        heads: Its attention heads.
        kv_heads: Its key/value heads.
        ffn: Its MLP's intermediate size.
        head_rank: Make it a low-rank ALiBi decoder, whose heads work at this rank.
        warmstart_from: Begin a new run with the tensors of this one that fit. With no model flags, in its shape too.
        x2: With --warmstart-from: twice the earlier model's layers.
        continue_from: Begin a new run, on its own data and schedule, with the weights and the optimizer's state of this
            one.
        freeze: Do not train the parameters whose whole names match, such as '*.layers.[0-3].*'.
        tokenizer: `bytes` is built in. Default: the model's own; for a new model $TOKENIZER_ID, or the preset's.
        add_tokens: New tokens for the tokenizer. The model gets rows for them, which train under LoRA too.
        attn: The attention kernel.
        trust_remote_code: Run Python code that comes with the model or the tokenizer.
        data: What to train on: a file, a folder, a glob, a data set on the Hub, or a mix. It may be repeated.
        data_weights: How many times an epoch has each --data, in their order. 0.5 is half of it, another half each
            epoch.
        max_rows: Read only the first N rows of each --data, or a share of them, such as 20%.
        data_config: The data set's config. Default: the one that its card says.
        data_split: The split of a data set or a folder. Default: train, if it has splits.
        data_revision: A branch, tag or commit on the Hub. Default: the newest at the run's first launch.
        encoding: Of the data's text files, and of a --config that is not UTF-8: cp1252, cp1250, utf-16 or another.
        streaming: Read and tokenize while training, and keep nothing on the disk.
        skip_broken_rows: Leave out and count the rows that cannot be read, instead of stopping.
        val_data: What to validate on. Of the same folder or data set as --data: its validation split.
        val_frac: The share of the documents to hold out for validation.
        val_every: Steps between validations. Default: a tenth of the run. The last step is always validated.
        seq_len: Cut rows at this many tokens. Default: none is cut. For packed text and streams: 1,024, or the model's
            limit.
        text_field: The field that holds the text.
        prompt_field: The field that holds the prompt.
        response_field: The field that holds the reply.
        pack: Packing: join documents and cut them into windows of --seq-len. Default: for text, not prompts.
        cross_document: Let the packed documents of a window attend to each other, with positions that run on.
        batching: flat is padding-free: samples end to end. pad fills each micro-batch up to its longest sample.
        data_seed: Seed of the sample order. Default: --seed.
        cache_dir: Where tokenized data and compiled code are kept. Default: $PLIMSOLL_CACHE, or ~/.cache/plimsoll.
        chat_template: A Jinja file, a model that has one, chatml, builtin, or none for raw prompts. Default: the
            model's.
        template_args: Variables for the template, such as {"enable_thinking": false}.
        system: A system message for the rows that have none.
        train_on: The targets: every reply, only the last, or the prompts too.
        objective: The loss. auto is dpo for rows with `chosen` and `rejected`, and otherwise lm: next-token prediction.
        beta: The beta of a preference loss. Default: 0.1, and for simpo 2.
        ref_model: The reference of dpo, ipo and kto. Default: the model as the run began.
        simpo_gamma: The margin that simpo aims at. Default: 0.5.
        kto_weights: The weights of kto's desirable and undesirable rows. Default: 1,1.
        teacher: The model that distill learns from. It must have the same tokenizer.
        teacher_in_4bit: Keep the teacher in 4 bits.
        distill_weight: The share of KL(teacher, student) in distill's loss. The rest is cross-entropy. Default: 0.9.
        temperature: Of both models in that divergence. Default: 1.
        lora_rank: Freeze --model, and train adapters of this rank.
        lora_alpha: LoRA's alpha. Default: twice the rank.
        lora_targets: The target modules, such as q_proj,v_proj or all-linear,-experts. Default: the text tower's linear
            layers and experts, but not the head or a router.
        lora_also: Train these whole, beside the adapters.
        lora_dropout: Dropout on the adapters' inputs.
        load_in_4bit: Keep the frozen model in 4 bits (QLoRA).
        auto_grow: Lengthen the windows of packed text as the run goes on.
        grow_plan: The lengths, in order. Default: five, from 9/16 of --seq-len up to it.
        grow_every_steps: Steps at each length.
        halve_on_oom: As a last resort, halve the windows of packed text, down to 128. That changes the run.
        batch_size: The global batch: samples per optimizer step, over all GPUs. Default: 32, or fewer for little data.
        batch_tokens: The global batch in tokens instead: whole samples up to this many, not counting padding.
        micro_batch: The per-device micro-batch size, as a budget of N x --seq-len tokens, or twice that for pairs.
            Default: see --micro-tokens.
        accum: Gradient accumulation steps. The first launch fixes the global batch at --micro-batch x N x GPUs.
        micro_tokens: Tokens per micro-batch; gradient accumulation does the rest. Default: what fits, up to a cap.
        memory_limit: Per process, such as 2GiB; on a CPU, resident memory. Default: what is free.
        headroom: The share of the limit kept free.
        grad_ckpt: Gradient (activation) checkpointing of all blocks, or of none. Default: as much as is needed.
        probe_only: Find the micro-batch that fits, write probe.json and exit.
        max_steps: The run's length in steps. Of several lengths, the shortest counts.
        tokens: Its length in tokens, less padding.
        epochs: Its length in passes over the data.
        early_stop: End the run when N validations in a row have not improved on the best. It turns --keep-best on.
        stop_after_steps: Stop on a checkpoint after this many steps of this launch.
        max_time: Stop on a checkpoint within this time of this launch, such as 11.5h.
        optim: The optimizer.
        lr: The peak learning rate.
        min_lr: The learning rate at the end.
        betas: AdamW's betas. The first is also SGD's momentum.
        eps: AdamW's epsilon.
        weight_decay: Weight decay. Norms and biases have none.
        max_grad_norm: Clip the gradient to this norm; 0 turns clipping off.
        balance_weight: Of the experts' load-balancing (auxiliary) loss; 0 turns it off. Default: the config's, if the
            routers train.
        schedule: The learning-rate schedule. wsd is warmup, stable, decay.
        warmup_frac: The warmup ratio: the share of the steps in which the learning rate rises.
        warmup_steps: The warmup as a number of steps, in place of --warmup-frac.
        decay_frac: The share of the run that wsd spends decaying.
        seed: Seed of new weights and of dropout.
        on_divergence: Stop with exit status 5, or go back to a good checkpoint and skip the offending steps.
        divergence_patience: This many skipped or spiking steps in a row are a divergence.
        nproc: Processes (ranks) to launch on this machine. Default: one for each visible GPU.
        engine: Plain data parallelism (DDP), a ZeRO stage or FSDP. auto shards only what it must.
        offload: Keep the optimizer's state in host memory. Default: only if the run needs it.
        precision: Mixed precision. auto is bf16 from Ampere on, fp16 on older GPUs, and fp32 on a CPU.
        fp8_fallback: Where FP8 is asked for and there is none, go on as under auto.
        torch_compile: Use torch.compile; with no value, always. Default: on a GPU, if the run is long enough to gain.
        collective_timeout: How long a rank waits for the others within a step.
        dry_run: Print parameter counts and the memory and step arithmetic, and exit.
        out: The output directory. Default: one under runs/, named after the model and the data.
        resume: Continue the run in --out, start afresh, or continue from this checkpoint or run folder.
        save_every_steps: Steps between checkpoints.
        save_every_epochs: Passes over the data between checkpoints, such as 1 or 0.25.
        save_every_sec: Training time between checkpoints.
        keep: How many of the newest checkpoints to keep.
        keep_best: Also keep the checkpoint with the lowest validation loss.
        milestone_steps: Take a checkpoint every N steps that is kept for good, here and on the Hub.
        report_to: Also send the metrics to tensorboard, wandb or trackio.
        sample_prompt: Show the greedy reply to this prompt every --val-every steps. It may be repeated; "" stops that.
        hub_repo: Keep verified checkpoints in this Hugging Face repo too, and resume from it. `none` stops that.
        public: Allow --hub-repo to be public, and create it so. Without this, nothing is sent to a public repo.
        push_every_steps: Steps between uploads, and the default of --save-every-steps. Default: every checkpoint is
            uploaded.
        hub_keep: How many of the newest checkpoints to keep on the Hub. Default: --keep.
        hub_verify: Check an upload by downloading and hashing it, or only by the hashes that the Hub reports.
        hub_patience: How long a request to the Hub is retried.
        prune: Delete local checkpoints once the Hub holds a verified copy of the newest.
        root: The same as data.
        source: The same as data.
        block: The same as seq_len.
        learning_rate: The same as lr.
        steps: The same as max_steps.
        target_tokens: The same as tokens.
        save_dir: The same as out.
        amp: The same as precision='auto'.
        fp8_only: The same as precision='fp8'.
    """

def train(
    config: str | PathLike[str] | None = None,
    *,
    callbacks: Iterable[Callable[[dict[str, Any]], object]] = (),
    model: str | PathLike[str] | None = None,
    preset: Literal['tiny', 'ounce100m', 'small', 'smallx2', 'base'] | None = None,
    layers: int | float | str | None = None,
    hidden: int | float | str | None = None,
    heads: int | float | str | None = None,
    kv_heads: int | float | str | None = None,
    ffn: int | float | str | None = None,
    head_rank: int | float | str | None = None,
    warmstart_from: str | PathLike[str] | None = None,
    x2: bool | None = None,
    continue_from: str | PathLike[str] | None = None,
    freeze: Sequence[str] | str | None = None,
    tokenizer: str | PathLike[str] | None = None,
    add_tokens: Sequence[str] | str | None = None,
    attn: Literal['auto', 'sdpa', 'eager', 'flash_attention_2'] | None = None,
    trust_remote_code: bool | None = None,
    data: str | Iterable[Any] | PathLike[str] | None = None,
    data_weights: Sequence[float] | str | None = None,
    max_rows: int | float | str | None = None,
    data_config: str | None = None,
    data_split: str | None = None,
    data_revision: str | None = None,
    encoding: str | None = None,
    streaming: bool | None = None,
    skip_broken_rows: bool | None = None,
    val_data: str | Iterable[Any] | PathLike[str] | None = None,
    val_frac: float | None = None,
    val_every: int | float | str | None = None,
    seq_len: int | float | str | None = None,
    text_field: str | None = None,
    prompt_field: str | None = None,
    response_field: str | None = None,
    pack: bool | None = None,
    cross_document: bool | None = None,
    batching: Literal['auto', 'flat', 'pad'] | None = None,
    data_seed: int | None = None,
    cache_dir: str | PathLike[str] | None = None,
    chat_template: str | PathLike[str] | None = None,
    template_args: Mapping[str, Any] | str | None = None,
    system: str | None = None,
    train_on: Literal['replies', 'last', 'all'] | None = None,
    objective: Literal['auto', 'lm', 'dpo', 'ipo', 'simpo', 'orpo', 'kto', 'distill'] | None = None,
    beta: float | None = None,
    ref_model: str | PathLike[str] | None = None,
    simpo_gamma: float | None = None,
    kto_weights: Sequence[float] | str | None = None,
    teacher: str | PathLike[str] | None = None,
    teacher_in_4bit: bool | None = None,
    distill_weight: float | None = None,
    temperature: float | None = None,
    lora_rank: int | float | str | None = None,
    lora_alpha: float | None = None,
    lora_targets: Sequence[str] | str | None = None,
    lora_also: Sequence[Literal['embeddings', 'head']] | str | None = None,
    lora_dropout: float | None = None,
    load_in_4bit: bool | None = None,
    auto_grow: bool | None = None,
    grow_plan: Sequence[int | float | str] | str | None = None,
    grow_every_steps: int | float | str | None = None,
    halve_on_oom: bool | None = None,
    batch_size: int | float | str | None = None,
    batch_tokens: int | float | str | None = None,
    micro_batch: int | float | str | None = None,
    accum: int | float | str | None = None,
    micro_tokens: int | float | str | None = None,
    memory_limit: int | float | str | None = None,
    headroom: float | None = None,
    grad_ckpt: bool | None = None,
    probe_only: bool | None = None,
    max_steps: int | float | str | None = None,
    tokens: int | float | str | None = None,
    epochs: float | None = None,
    early_stop: int | float | str | None = None,
    stop_after_steps: int | float | str | None = None,
    max_time: int | float | str | None = None,
    optim: Literal['adamw', 'muon', 'adafactor', 'sgd', 'adamw_8bit', 'adamw_bf16'] | None = None,
    lr: float | None = None,
    min_lr: float | None = None,
    betas: Sequence[float] | str | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
    max_grad_norm: float | None = None,
    balance_weight: float | None = None,
    schedule: Literal['wsd', 'cosine', 'linear', 'constant'] | None = None,
    warmup_frac: float | None = None,
    warmup_steps: int | float | str | None = None,
    decay_frac: float | None = None,
    seed: int | None = None,
    on_divergence: Literal['stop', 'rollback'] | None = None,
    divergence_patience: int | float | str | None = None,
    nproc: int | float | str | None = None,
    engine: Literal['auto', 'ddp', 'zero1', 'zero2', 'zero3', 'fsdp'] | None = None,
    offload: bool | None = None,
    precision: Literal['auto', 'fp32', 'bf16', 'fp16', 'fp8'] | None = None,
    fp8_fallback: bool | None = None,
    torch_compile: Literal['auto'] | bool | None = None,
    collective_timeout: int | float | str | None = None,
    dry_run: bool | None = None,
    out: str | PathLike[str] | None = None,
    resume: str | PathLike[str] | None = None,
    save_every_steps: int | float | str | None = None,
    save_every_epochs: float | None = None,
    save_every_sec: int | float | str | None = None,
    keep: int | float | str | None = None,
    keep_best: bool | None = None,
    milestone_steps: int | float | str | None = None,
    report_to: Sequence[Literal['tensorboard', 'wandb', 'trackio']] | str | None = None,
    sample_prompt: Sequence[str] | str | None = None,
    hub_repo: str | None = None,
    public: bool | None = None,
    push_every_steps: int | float | str | None = None,
    hub_keep: int | float | str | None = None,
    hub_verify: Literal['download', 'metadata'] | None = None,
    hub_patience: int | float | str | None = None,
    prune: bool | None = None,
    root: str | Iterable[Any] | PathLike[str] | None = None,
    source: str | Iterable[Any] | PathLike[str] | None = None,
    block: int | float | str | None = None,
    learning_rate: float | None = None,
    steps: int | float | str | None = None,
    target_tokens: int | float | str | None = None,
    save_dir: str | PathLike[str] | None = None,
    amp: bool | None = None,
    fp8_only: bool | None = None,
) -> TrainResult:
    """Train a model, or continue the run that is in `out`. An expected failure raises a `PlimsollError`.

    The keywords are the flags of `plimsoll train`. One that is left out gets a default that suits the job, or on a
    resume the run's own. `data` and `val_data` also take rows: a list of dicts or texts, a Dataset or a DataFrame.

    Args:
        config: A file of settings, in TOML, YAML or JSON. The keywords override it.
        callbacks: Functions that get each step's metrics, in this process. Returning True stops on a checkpoint.
        model: A transformers causal LM to fine-tune.
        preset: A new model of a named shape. With no model flags at all: tiny.
        layers: Layers of a new Llama-style model. Sizes that are left out are derived.
        hidden: Its hidden size.
        heads: Its attention heads.
        kv_heads: Its key/value heads.
        ffn: Its MLP's intermediate size.
        head_rank: Make it a low-rank ALiBi decoder, whose heads work at this rank.
        warmstart_from: Begin a new run with the tensors of this one that fit. With no model flags, in its shape too.
        x2: With --warmstart-from: twice the earlier model's layers.
        continue_from: Begin a new run, on its own data and schedule, with the weights and the optimizer's state of this
            one.
        freeze: Do not train the parameters whose whole names match, such as '*.layers.[0-3].*'.
        tokenizer: `bytes` is built in. Default: the model's own; for a new model $TOKENIZER_ID, or the preset's.
        add_tokens: New tokens for the tokenizer. The model gets rows for them, which train under LoRA too.
        attn: The attention kernel.
        trust_remote_code: Run Python code that comes with the model or the tokenizer.
        data: What to train on: a file, a folder, a glob, a data set on the Hub, or a mix. It may be repeated.
        data_weights: How many times an epoch has each --data, in their order. 0.5 is half of it, another half each
            epoch.
        max_rows: Read only the first N rows of each --data, or a share of them, such as 20%.
        data_config: The data set's config. Default: the one that its card says.
        data_split: The split of a data set or a folder. Default: train, if it has splits.
        data_revision: A branch, tag or commit on the Hub. Default: the newest at the run's first launch.
        encoding: Of the data's text files, and of a --config that is not UTF-8: cp1252, cp1250, utf-16 or another.
        streaming: Read and tokenize while training, and keep nothing on the disk.
        skip_broken_rows: Leave out and count the rows that cannot be read, instead of stopping.
        val_data: What to validate on. Of the same folder or data set as --data: its validation split.
        val_frac: The share of the documents to hold out for validation.
        val_every: Steps between validations. Default: a tenth of the run. The last step is always validated.
        seq_len: Cut rows at this many tokens. Default: none is cut. For packed text and streams: 1,024, or the model's
            limit.
        text_field: The field that holds the text.
        prompt_field: The field that holds the prompt.
        response_field: The field that holds the reply.
        pack: Packing: join documents and cut them into windows of --seq-len. Default: for text, not prompts.
        cross_document: Let the packed documents of a window attend to each other, with positions that run on.
        batching: flat is padding-free: samples end to end. pad fills each micro-batch up to its longest sample.
        data_seed: Seed of the sample order. Default: --seed.
        cache_dir: Where tokenized data and compiled code are kept. Default: $PLIMSOLL_CACHE, or ~/.cache/plimsoll.
        chat_template: A Jinja file, a model that has one, chatml, builtin, or none for raw prompts. Default: the
            model's.
        template_args: Variables for the template, such as {"enable_thinking": false}.
        system: A system message for the rows that have none.
        train_on: The targets: every reply, only the last, or the prompts too.
        objective: The loss. auto is dpo for rows with `chosen` and `rejected`, and otherwise lm: next-token prediction.
        beta: The beta of a preference loss. Default: 0.1, and for simpo 2.
        ref_model: The reference of dpo, ipo and kto. Default: the model as the run began.
        simpo_gamma: The margin that simpo aims at. Default: 0.5.
        kto_weights: The weights of kto's desirable and undesirable rows. Default: 1,1.
        teacher: The model that distill learns from. It must have the same tokenizer.
        teacher_in_4bit: Keep the teacher in 4 bits.
        distill_weight: The share of KL(teacher, student) in distill's loss. The rest is cross-entropy. Default: 0.9.
        temperature: Of both models in that divergence. Default: 1.
        lora_rank: Freeze --model, and train adapters of this rank.
        lora_alpha: LoRA's alpha. Default: twice the rank.
        lora_targets: The target modules, such as q_proj,v_proj or all-linear,-experts. Default: the text tower's linear
            layers and experts, but not the head or a router.
        lora_also: Train these whole, beside the adapters.
        lora_dropout: Dropout on the adapters' inputs.
        load_in_4bit: Keep the frozen model in 4 bits (QLoRA).
        auto_grow: Lengthen the windows of packed text as the run goes on.
        grow_plan: The lengths, in order. Default: five, from 9/16 of --seq-len up to it.
        grow_every_steps: Steps at each length.
        halve_on_oom: As a last resort, halve the windows of packed text, down to 128. That changes the run.
        batch_size: The global batch: samples per optimizer step, over all GPUs. Default: 32, or fewer for little data.
        batch_tokens: The global batch in tokens instead: whole samples up to this many, not counting padding.
        micro_batch: The per-device micro-batch size, as a budget of N x --seq-len tokens, or twice that for pairs.
            Default: see --micro-tokens.
        accum: Gradient accumulation steps. The first launch fixes the global batch at --micro-batch x N x GPUs.
        micro_tokens: Tokens per micro-batch; gradient accumulation does the rest. Default: what fits, up to a cap.
        memory_limit: Per process, such as 2GiB; on a CPU, resident memory. Default: what is free.
        headroom: The share of the limit kept free.
        grad_ckpt: Gradient (activation) checkpointing of all blocks, or of none. Default: as much as is needed.
        probe_only: Find the micro-batch that fits, write probe.json and exit.
        max_steps: The run's length in steps. Of several lengths, the shortest counts.
        tokens: Its length in tokens, less padding.
        epochs: Its length in passes over the data.
        early_stop: End the run when N validations in a row have not improved on the best. It turns --keep-best on.
        stop_after_steps: Stop on a checkpoint after this many steps of this launch.
        max_time: Stop on a checkpoint within this time of this launch, such as 11.5h.
        optim: The optimizer.
        lr: The peak learning rate.
        min_lr: The learning rate at the end.
        betas: AdamW's betas. The first is also SGD's momentum.
        eps: AdamW's epsilon.
        weight_decay: Weight decay. Norms and biases have none.
        max_grad_norm: Clip the gradient to this norm; 0 turns clipping off.
        balance_weight: Of the experts' load-balancing (auxiliary) loss; 0 turns it off. Default: the config's, if the
            routers train.
        schedule: The learning-rate schedule. wsd is warmup, stable, decay.
        warmup_frac: The warmup ratio: the share of the steps in which the learning rate rises.
        warmup_steps: The warmup as a number of steps, in place of --warmup-frac.
        decay_frac: The share of the run that wsd spends decaying.
        seed: Seed of new weights and of dropout.
        on_divergence: Stop with exit status 5, or go back to a good checkpoint and skip the offending steps.
        divergence_patience: This many skipped or spiking steps in a row are a divergence.
        nproc: Processes (ranks) to launch on this machine. Default: one for each visible GPU.
        engine: Plain data parallelism (DDP), a ZeRO stage or FSDP. auto shards only what it must.
        offload: Keep the optimizer's state in host memory. Default: only if the run needs it.
        precision: Mixed precision. auto is bf16 from Ampere on, fp16 on older GPUs, and fp32 on a CPU.
        fp8_fallback: Where FP8 is asked for and there is none, go on as under auto.
        torch_compile: Use torch.compile; with no value, always. Default: on a GPU, if the run is long enough to gain.
        collective_timeout: How long a rank waits for the others within a step.
        dry_run: Print parameter counts and the memory and step arithmetic, and exit.
        out: The output directory. Default: one under runs/, named after the model and the data.
        resume: Continue the run in --out, start afresh, or continue from this checkpoint or run folder.
        save_every_steps: Steps between checkpoints.
        save_every_epochs: Passes over the data between checkpoints, such as 1 or 0.25.
        save_every_sec: Training time between checkpoints.
        keep: How many of the newest checkpoints to keep.
        keep_best: Also keep the checkpoint with the lowest validation loss.
        milestone_steps: Take a checkpoint every N steps that is kept for good, here and on the Hub.
        report_to: Also send the metrics to tensorboard, wandb or trackio.
        sample_prompt: Show the greedy reply to this prompt every --val-every steps. It may be repeated; "" stops that.
        hub_repo: Keep verified checkpoints in this Hugging Face repo too, and resume from it. `none` stops that.
        public: Allow --hub-repo to be public, and create it so. Without this, nothing is sent to a public repo.
        push_every_steps: Steps between uploads, and the default of --save-every-steps. Default: every checkpoint is
            uploaded.
        hub_keep: How many of the newest checkpoints to keep on the Hub. Default: --keep.
        hub_verify: Check an upload by downloading and hashing it, or only by the hashes that the Hub reports.
        hub_patience: How long a request to the Hub is retried.
        prune: Delete local checkpoints once the Hub holds a verified copy of the newest.
        root: The same as data.
        source: The same as data.
        block: The same as seq_len.
        learning_rate: The same as lr.
        steps: The same as max_steps.
        target_tokens: The same as tokens.
        save_dir: The same as out.
        amp: The same as precision='auto'.
        fp8_only: The same as precision='fp8'.
    """
