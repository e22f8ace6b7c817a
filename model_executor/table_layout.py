"""The columns of the device's request table: int32, with floats stored by their bits."""

from scheduler.requests import MAX_STOP_TOKEN_IDS

LENGTH = 0  # Tokens with KV in the cache, which is also the position of the last token.
LAST_TOKEN = 1
TEMPERATURE = 2
TOP_P = 3
MIN_P = 4
TOP_K = 5
SEED_LOW = 6
SEED_HIGH = 7
BANNED_UNTIL = 8
BANNED_COUNT = 9
BANNED_IDS = 16
PAGES = BANNED_IDS + MAX_STOP_TOKEN_IDS

# In place of a token's position and id: both are to be read from its table row.
FROM_TABLE = -1
