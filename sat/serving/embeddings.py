"""`/v1/embeddings`: the vectors of `model.embed`, as lists of numbers or in Base64."""

import base64
import struct

from sat.serving import limits
from sat.serving.answers import Answer, Json, blaming
from sat.serving.api_errors import ApiError
from sat.serving.fields import Fields, check_count
from sat.serving.jobs import Job, Update
from sat.serving.sampling_fields import MOST_TOKENS
from sat.serving.scheduler import Scheduler
from sat.serving.served_model import ServedModel


def prepare_embeddings(fields: Fields, model: ServedModel, scheduler: Scheduler) -> "EmbeddingAnswer":
    """Check an embedding request and make its job. This tokenizes, so it runs in a worker thread."""
    texts = fields.require("input", str, list)
    if isinstance(texts, str):
        texts = [texts]
    if not all(isinstance(text, str) for text in texts):
        raise fields.error("input", "must be a string or a list of strings, and not token ids.", "invalid_type")
    if not texts or not all(texts):
        raise fields.error("input", "is empty, or has an empty string.")
    check_count(len(texts), limits.MAX_EMBEDDING_INPUTS, "input", "texts")
    is_base64 = fields.choice("encoding_format", ("float", "base64"), "float") == "base64"
    width = fields.number("dimensions", int, 1, MOST_TOKENS)
    fields.ignore("user")
    fields.finish()

    model.check_characters([len(text) for text in texts], "input")
    with blaming("input"):
        job = scheduler.embedding(model.name, texts)
    return EmbeddingAnswer(model, job, is_base64, width)


class EmbeddingAnswer(Answer):
    def __init__(self, model: ServedModel, job: Job, is_base64: bool, width: int | None) -> None:
        super().__init__(model, [job])
        self._is_base64, self._width = is_base64, width
        self._data: list[Json] = []

    def add(self, number: int, update: Update) -> list[Json]:
        for vector in update.embeddings or ():
            if self._width not in (None, len(vector)):  # only the result shows it: a checkpoint may project its vectors
                message = f"dimensions must be {len(vector)}, the width of this model's embeddings, or be left out."
                raise ApiError(message, "dimensions", code="unsupported_value")
            embedding = _as_base64(vector) if self._is_base64 else vector
            self._data.append({"object": "embedding", "index": len(self._data), "embedding": embedding})
        return []

    def whole(self) -> Json:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self.jobs[0].prompt_tokens)
        return {"object": "list", "data": self._data, "model": self.model.name, "usage": usage}


def _as_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
