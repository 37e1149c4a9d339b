"""The fixed limits on a request. Each is checked before the work that it guards.

Those on schemas and regular expressions are in `sat.generation.grammars`.
"""

#: Objects, lists and their items in a body. Each takes far more memory than its text, once it is parsed.
MAX_JSON_VALUES = 1_000_000
MAX_JSON_DEPTH = 64
#: The bodies of all open requests together may be this many times the largest body.
BODIES_IN_MEMORY = 16

#: The text of all prompts, messages or inputs of one request.
MAX_CHARACTERS = 2_000_000
#: A prompt with more characters than this for each token of the context is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 32
MAX_MESSAGES = 2048
MAX_EMBEDDING_INPUTS = 2048
#: Prompts times `n`.
MAX_CHOICES = 256

MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_BIASED_TOKENS = 1024
MAX_TOP_LOGPROBS = 20
#: The log-probabilities that one answer may hold, the likeliest tokens' included.
MAX_LOGPROBS = 2_000_000

MAX_TOOLS = 128
#: All tools together, as JSON.
MAX_TOOL_CHARACTERS = 256_000

MAX_IMAGES = 8
#: All images of a request together. A small file can declare a huge picture.
MAX_IMAGE_PIXELS = 50_000_000
#: The longer side over the shorter. A processor may scale the shorter side up to a fixed size.
MAX_ASPECT_RATIO = 200
