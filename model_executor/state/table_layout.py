"""The columns of the device's request table: int32, with floats stored by their bits."""

from scheduler.config import MAX_CANVAS_LENGTH, MAX_DRAFT_STEPS
from scheduler.requests import MAX_BIASES, MAX_STOP_TOKEN_IDS

LENGTH = 0  # Confirmed tokens with KV in the cache, which is also the position of the last token.
MAX_LENGTH = 1  # The prompt and all the output allowed.
TEMPERATURE = 2
TOP_P = 3
MIN_P = 4
TOP_K = 5
SEED_LOW = 6
SEED_HIGH = 7
BANNED_UNTIL = 8
BANNED_COUNT = 9
DEFERRED = 10  # 1 if tokens are drawn after the graph. Only then are the next five columns read.
PROMPT_LENGTH = 11
REPETITION = 12
PRESENCE = 13
FREQUENCY = 14
BIAS_COUNT = 15
# The token at position LENGTH + offset is in column LAST_TOKEN + offset. Offset -1 holds a token
# that the draft has yet to read, or NO_TOKEN. Offsets from 1 hold the draft's proposals. A read has
# its canvas there instead, from offset 0. Until a prefill ends, offset 0 holds any `next_id`.
LAST_TOKEN = 32
BANNED_IDS = LAST_TOKEN + max(1 + MAX_DRAFT_STEPS, MAX_CANVAS_LENGTH)
BIAS_IDS = BANNED_IDS + MAX_STOP_TOKEN_IDS
BIASES = BIAS_IDS + MAX_BIASES
PAGES = BIASES + MAX_BIASES  # Page table 0, and then any layer tables.

# Given in place of a token's id, this has the id read from the request's table entry. The token's
# position is then an offset from the request's last token.
FROM_TABLE = -1
