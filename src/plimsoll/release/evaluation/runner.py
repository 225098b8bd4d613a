"""Find what is not yet measured, try each on a few examples, then measure, save and push them one by one."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from transformers import PreTrainedModel

from plimsoll.checkpoint.saved import SavedModel
from plimsoll.config.units import counted, format_duration
from plimsoll.data.sampling.steps import Cursor
from plimsoll.errors import DoesNotFitError, InputError, PlimsollError, first_line, missing_extra
from plimsoll.hub.pace import Pace
from plimsoll.hub.repo import Repo
from plimsoll.hub.retries import HubError
from plimsoll.memory.meter import is_oom
from plimsoll.model.configs import last_position, position_limit
from plimsoll.release.evaluation.perplexity import Perplexity
from plimsoll.release.evaluation.results import Conditions, EvalResult, ResultStore, Score, as_table
from plimsoll.release.identity import ModelIdentity
from plimsoll.release.loading import Compute, tokenizer_of, using
from plimsoll.release.options import EvaluationOptions
from plimsoll.store.layout import CURSOR

log = logging.getLogger(__name__)

_SMOKE_EXAMPLES = 2
_LONGEST_DEFAULT_WINDOW = 2048
# A push that fails is made up for with the next, so it need not hold up the tasks for long.
_PATIENCE_SECONDS = 120.0


class Benchmark(Protocol):
    name: str

    @property
    def conditions(self) -> Mapping[str, object]:
        """Those fields of `Conditions` that are its own."""

    def measure(self, model: PreTrainedModel, batch_size: int, limit: int | None) -> list[Score]: ...


def evaluate(where: str, options: EvaluationOptions, trust_remote_code: bool = False) -> list[EvalResult]:
    if options.chosen_tasks and not (find_spec("lm_eval") and find_spec("accelerate")):
        raise missing_extra("Running tasks", "lm-eval", "eval")
    compute = Compute.choose(options.precision, options.fp8_fallback)
    with using(where, trust_remote_code, options.step) as saved:
        return Evaluation(saved, compute, options).run()


class Evaluation:
    def __init__(self, saved: SavedModel, compute: Compute, options: EvaluationOptions) -> None:
        self._saved, self._compute, self._options = saved, compute, options
        if (options.seq_len or 0) > (limit := last_position(saved.blueprint.config)):
            raise InputError(f"The model has only {limit:,} positions.", "Lower --seq-len.")
        self._identity, self._tokenizer = ModelIdentity.of(saved), tokenizer_of(saved)
        if options.chat and not self._tokenizer.chat_template:
            raise InputError("The model has no chat template.", "Drop --chat.")
        self._store = ResultStore(Path(options.out).expanduser(), self._identity.origin)
        name = options.hub_repo
        self._repo = Repo(name, patience=_PATIENCE_SECONDS, public=options.public) if name else None
        self._pace = Pace(commits=1)
        self._results: dict[Conditions, EvalResult] = {}
        self._on_hub: set[str] = set()
        self._mentioned: set[str] = set()
        self._failures: dict[str, PlimsollError] = {}

    def run(self) -> list[EvalResult]:
        self._store.require_writable()
        if self._repo is not None:
            self._repo.ensure_writable()
            self._on_hub = self._store.pull(self._repo)
        if pending := self._pending():
            model = self._compute.load(self._saved)
            log.info("First a smoke test of %s, on %d examples each.", counted(len(pending), "task"), _SMOKE_EXAMPLES)
            for conditions, benchmark in self._smoke_tested(pending, model).items():
                self._complete(conditions, benchmark, model)
        results = list(self._results.values())
        if results:
            log.info("\n%s\n\nThe results are in %s.", as_table(results), self._store.folder)
        self._push()
        self._raise_failures()
        return results

    def _pending(self) -> dict[Conditions, Benchmark]:
        pending = {}
        precision = f"{self._compute}{' on a 4-bit base' * self._saved.has_4bit_base}"
        shared = {"model_sha": self._identity.files, "precision": precision, "limit": self._options.limit}
        for given, make in self._benchmarks():
            with self._isolating(given):
                benchmark = make()
                conditions = Conditions.model_validate({"name": benchmark.name, **shared, **benchmark.conditions})
                if (result := self._store.find(conditions)) is None:
                    pending[conditions] = benchmark
                else:
                    log.info("%s is done already.", benchmark.name)
                    self._results[conditions] = result
        return pending

    def _benchmarks(self) -> Iterator[tuple[str, Callable[[], Benchmark]]]:
        options = self._options
        for data in options.data:
            yield data, partial(Perplexity, data, self._window, self._saved, self._tokenizer, options)
        if options.chosen_tasks:
            from plimsoll.release.evaluation.harness import HarnessTask, TaskIndex

            index = TaskIndex(options.include_path)
            for task in options.chosen_tasks:
                yield task, partial(HarnessTask, task, index, self._tokenizer, options)

    @cached_property
    def _window(self) -> int:
        cursor = self._saved.folder / CURSOR
        longest = min(position_limit(self._saved.blueprint.config) or _LONGEST_DEFAULT_WINDOW, _LONGEST_DEFAULT_WINDOW)
        return self._options.seq_len or (Cursor.read(cursor).seq_len if cursor.exists() else longest)

    def _smoke_tested(
        self, pending: dict[Conditions, Benchmark], model: PreTrainedModel
    ) -> dict[Conditions, Benchmark]:
        """A task that cannot run says so in the first minutes, and not after the hours that those before it take."""
        passed = {}
        for conditions, benchmark in pending.items():
            with self._isolating(benchmark.name):
                self._measure(benchmark, model, _SMOKE_EXAMPLES)
                passed[conditions] = benchmark
        return passed

    def _complete(self, conditions: Conditions, benchmark: Benchmark, model: PreTrainedModel) -> None:
        self._mention_failures()
        log.info("Running %s.", benchmark.name)
        started = time.monotonic()
        with self._isolating(benchmark.name):
            scores = self._measure(benchmark, model, self._options.limit)
            result = EvalResult(
                conditions=conditions, scores=scores, seconds=time.monotonic() - started, versions=_versions()
            )
            figures = "; ".join(f"{metric} {value}" for _, metric, value, *_ in result.rows())
            log.info("%s took %s: %s", benchmark.name, format_duration(result.seconds), figures)
            self._store.save(result)
            self._results[conditions] = result
        try:
            # Results that come faster than the Hub takes commits go with a later one.
            if self._pace.room():
                self._push()
        except HubError as error:
            log.warning("%s The result is saved here, and the push will be tried again.", error.cause)

    def _measure(self, benchmark: Benchmark, model: PreTrainedModel, limit: int | None) -> list[Score]:
        """The longest examples go first, so little is lost to an OOM."""
        batch_size = self._options.batch_size or (32 if model.device.type == "cuda" else 4)
        while batch_size:
            try:
                return benchmark.measure(model, batch_size, limit)
            except (RuntimeError, MemoryError) as error:
                if not is_oom(error):
                    raise
            log.warning("%s ran out of memory with a batch of %d.", benchmark.name, batch_size)
            batch_size //= 2
        raise DoesNotFitError("Even one example does not fit in memory.", "Lower --seq-len or --num-fewshot.")

    def _push(self) -> None:
        waiting = {conditions.file for conditions in self._results} - self._on_hub
        if self._repo is not None and waiting:
            self._pace.spend()
            self._store.push(self._repo, waiting)
            self._on_hub |= waiting

    @contextmanager
    def _isolating(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A task is other people's code and data, and may raise anything.
            fix = "Check the task's definition, and that its data can be reached."
            cause = f"{type(error).__name__}: {first_line(error)}"
            self._failures[name] = error if isinstance(error, PlimsollError) else InputError(cause, fix)

    def _mention_failures(self) -> None:
        """Before a long task, so that the user need not wait for its end to learn of them."""
        for name, failure in self._failures.items():
            if name not in self._mentioned:
                log.warning("%s has failed: %s The others go on.", name, failure.cause)
                self._mentioned.add(name)

    def _raise_failures(self) -> None:
        if self._failures:
            failures = self._failures.values()
            causes = "\n".join(
                f"{name} has failed" + (", as said above." if name in self._mentioned else f": {failure.cause}")
                for name, failure in self._failures.items()
            )
            fixes = [*dict.fromkeys(failure.fix for failure in failures), "The same command runs only what is missing."]
            raise type(next(iter(failures)))(causes, " ".join(fixes))


def _versions() -> dict[str, str]:
    libraries = ("plimsoll-trainer", "lm_eval", "torch", "transformers")
    return {name: found.version for name in libraries for found in metadata.distributions(name=name)}
