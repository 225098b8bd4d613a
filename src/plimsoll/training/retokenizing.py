"""A run from before rows became samples as they do now. It goes on from its step with the right ones.

A checkpoint knows its data only by its tokens, and the encoder that made those is gone. So other tokens are accepted
once, from data of the same name, and only if that has rows whose encoding was mended.
"""

import itertools
import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from plimsoll.checkpoint.state import Records
from plimsoll.config.resolve import storable
from plimsoll.config.settings import Settings
from plimsoll.data.reading.rows import Chat, Example, Exchange, PlainText, Preference
from plimsoll.data.reading.source import Listing
from plimsoll.data.sampling.bookmark import StreamState
from plimsoll.data.sampling.pools import PoolChangedError
from plimsoll.data.sampling.steps import Cursor, Feed, Retokenize
from plimsoll.engine.ranks import Ranks

log = logging.getLogger(__name__)

_ROWS_LOOKED_AT = 100_000


def is_from_before(stored: Records, settings: Settings) -> bool:
    old, new = stored.settings.settings, storable(settings)
    return "sample_version" not in old and all(old[name] == new[name] for name in ("data", "val_data"))


def retokenized(
    stored: Records, steps: Feed, listing: Listing, tokenizer: PreTrainedTokenizerBase, ranks: Ranks
) -> Records:
    """With a cursor that is in today's samples."""
    cursor = in_todays_samples(stored.cursor, steps)
    if cursor == stored.cursor or not ranks.on_lead(lambda: _has_mended_rows(listing, tokenizer)):
        return stored
    log.warning(
        "The samples differ from the checkpoint's. This run began before faults in the way from such rows to tokens "
        "were mended, so it goes on from step %d with the right ones, which `plimsoll preview` shows. If you have "
        "edited the data since, it trains on that too. The rows that --val-frac holds out may differ, in a stream or "
        "where rows are now left out.",
        cursor.step,
    )
    event = Retokenize(step=cursor.step + 1, dataset_files_sha=stored.cursor.dataset_files_sha)
    return replace(stored, cursor=cursor.model_copy(update={"events": (*cursor.events, event)}))


def in_todays_samples(cursor: Cursor, steps: Feed) -> Cursor:
    if cursor.state is None:
        start = steps.start(cursor.seq_len)
        return cursor.model_copy(update=start.model_dump(include={"dataset_files_sha", "shuffle_perm_sha"}))
    # A stream knows its files by their bytes, and only the pool that is in use by its tokens.
    try:
        steps.after(cursor)
    except PoolChangedError as error:
        taken = min(cursor.state.taken, max(0, error.size - 1))
        return cursor.model_copy(update={"state": StreamState(bookmark=cursor.state.bookmark, taken=taken)})
    return cursor


def _has_mended_rows(listing: Listing, tokenizer: PreTrainedTokenizerBase) -> bool:
    # SentencePiece puts a space before a text, and replies were once tokenized as texts.
    adds_a_space = not tokenizer.tokenize("a")[0].startswith("a")
    with closing(listing.examples()) as rows:
        return _any_mended((example for _, example in itertools.islice(rows, _ROWS_LOOKED_AT)), adds_a_space)


def _any_mended(examples: Iterable[Example], adds_a_space: bool) -> bool:
    others = (each for each in examples if not isinstance(each, PlainText))
    return any(
        isinstance(e, Chat | Preference) or e.has_extras or (isinstance(e, Exchange) and adds_a_space) for e in others
    )
