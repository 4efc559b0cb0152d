"""The draft sources that an engine has unless `draft_sources` names others."""

from pyllmtp.draft.drafter_loader import load_drafter
from pyllmtp.draft.grammar import load_grammar
from pyllmtp.draft.head_loader import load_head
from pyllmtp.draft.lookup import load_lookup
from pyllmtp.draft.prediction import load_prediction

# In order of preference: a request with `adaptive=False` drafts with the first one that loads.
DEFAULT_SOURCES = load_drafter, load_head, load_lookup, load_prediction, load_grammar
