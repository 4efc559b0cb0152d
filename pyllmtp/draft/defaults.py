"""The list of draft sources. No other module names them."""

from pyllmtp.draft.drafter_loader import load_drafter
from pyllmtp.draft.grammar import load_grammar
from pyllmtp.draft.head_loader import load_head
from pyllmtp.draft.lookup import load_lookup
from pyllmtp.draft.prediction import load_prediction
from pyllmtp.draft.source import DraftSource, SourceLoader, SourceSetup

# In order of preference: a request with `adaptive=False` drafts with the first one that loads.
LOADERS: list[SourceLoader] = [load_drafter, load_head, load_lookup, load_prediction, load_grammar]


def load_draft_sources(setup: SourceSetup) -> list[DraftSource]:
    return [source for load in LOADERS if (source := load(setup)) is not None]
