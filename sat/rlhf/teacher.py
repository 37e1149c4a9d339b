"""A teacher for distillation: loading it, checking that it fits the student, and the KL between their predictions."""

import json
from typing import Any

import torch
from torch import Tensor

from sat.errors import ConfigError
from sat.model import fast_paths
from sat.model import loss as scoring
from sat.model.base_model import BaseModel
from sat.model.head_scores import head_logits
from sat.ops.precision import at_least_fp32
from sat.rlhf import roles
from sat.rlhf.distill_config import Direction, TeacherConfig
from sat.tokenization import Tokenizer
from sat.transfers import send

#: Tokenizers with one vocabulary may still differ in how they treat case, accents, digits or spaces. This shows it.
_PROBE = "The Café's 12345 naïve\tWORDS,  don't\n\n    split (alike) 你好!"


def kl_divergence(student: Tensor, teacher: Tensor, direction: Direction, temperature: float = 1.0) -> Tensor:
    """Return the KL [...] in nats between two models' logits [..., vocabulary], both divided by `temperature`.

    "forward" is KL(teacher || student), and "reverse" is KL(student || teacher). It is computed in at least fp32.
    """
    pair = [at_least_fp32(logits) for logits in ((teacher, student) if direction == "forward" else (student, teacher))]
    log_p, log_q = ((logits if temperature == 1 else logits / temperature).log_softmax(-1) for logits in pair)
    p = log_p.exp()
    return (p * (log_p - log_q).masked_fill_(p == 0, 0)).sum(-1)  # a logit of -inf would make a NaN of 0 log 0


def fit_vocabulary(logits: Tensor, size: int) -> Tensor:
    """Give a teacher's logits [..., vocabulary] the student's `size`, where the two pad one tokenizer differently.

    An id that the teacher lacks is as unlikely as its least likely one. So the student learns to avoid its own padding,
    and the reverse KL stays finite.
    """
    missing = size - logits.size(-1)
    if missing <= 0:
        return logits[..., :size]
    return torch.cat([logits, logits.amin(-1, keepdim=True).expand(*logits.shape[:-1], missing)], -1)


class Teacher:
    """A frozen model whose predictions a student learns.

    Its layers run before the student's pass, and leave only their `states`. Its head runs inside the student's loss, on
    the same chunk of positions as the student's head. So neither model's logits exist for a whole batch.
    """

    def __init__(self, config: TeacherConfig, student: BaseModel, length: int) -> None:
        """Load the config's teacher, sharded as the student is. It must be able to read `length` tokens at once."""
        self.config, name = config, config.teacher
        self.model = roles.load_model(name, model_parallel_size=student.transformer.parallel_group.size)
        self.model.requires_grad_(False)
        roles.check_continues_text(self.model, f"teacher, {name},")
        _check_same_tokens(self.model, student, name)
        context = self.model.longest_input()
        if context and context < length:
            raise ConfigError(
                f"The teacher, {name}, takes at most {context} tokens, but a sample may have {length}. "
                f"Set seq_length to {context} or less."
            )
        if reason := fast_paths.needs_all_positions(self.model):
            raise ConfigError(
                f"The teacher, {name}, cannot give its logits a few positions at a time, because {reason}. "
                "Make its head a final_forward that is marked @tokenwise."
            )

    def states(self, input_ids: Tensor, mask: Tensor | None, keywords: dict[str, Any]) -> Tensor:
        """Return the hidden states [batch, length - 1, hidden] from which the teacher predicts each next token."""
        known_ids = input_ids.clamp(max=self.model.config.vocab_size - 1)  # a student may sample its own padding
        return scoring.head_inputs(self.model, known_ids, mask, keywords)

    def kl(self, logits: Tensor, targets: Tensor, states: Tensor) -> Tensor:
        """Return the KL [batch, length] for a chunk of the student's logits, and 0 where the target is -100."""
        with torch.no_grad():
            own = fit_vocabulary(head_logits(self.model, states, {}), logits.size(-1))
        values = kl_divergence(logits, own, self.config.divergence, self.config.distill_temperature)
        return values.masked_fill(send(targets, values.device) == scoring.IGNORED, 0)


def _check_same_tokens(teacher: BaseModel, student: BaseModel, name: str) -> None:
    """Raise unless an id means the same to both models. Without both tokenizers, only their sizes can be compared."""
    if isinstance(teacher.tokenizer, Tokenizer) and isinstance(student.tokenizer, Tokenizer):
        if difference := _difference(teacher.tokenizer, student.tokenizer):
            raise ConfigError(
                f"The teacher, {name}, has another tokenizer than the student: {difference}. Name a teacher with the "
                f"student's, or give a new student the teacher's with tokenizer: {name}."
            )
    elif teacher.config.vocab_size != student.config.vocab_size:
        raise ConfigError(
            f"The teacher, {name}, has {teacher.config.vocab_size} token ids and the student has "
            f"{student.config.vocab_size}. If the rest are padding, give both models their tokenizer to show it."
        )


def _difference(teacher: Tokenizer, student: Tokenizer) -> str | None:
    """Describe a way in which the tokenizers give a text other ids, or return None. Templates do not count."""
    theirs, ours = teacher.backend.get_vocab(), student.backend.get_vocab()
    if theirs != ours:
        token, _ = min(theirs.items() ^ ours.items(), key=lambda item: item[::-1])
        ids = [f"the id {vocabulary[token]}" if token in vocabulary else "no id" for vocabulary in (theirs, ours)]
        return f"{token!r} has {ids[0]} in the teacher's, and {ids[1]} in the student's"
    merges = [json.loads(tokenizer.backend.to_str())["model"].get("merges") for tokenizer in (teacher, student)]
    if merges[0] != merges[1]:
        return "their vocabularies are the same, but their merges differ"
    if teacher.encode(_PROBE, add_special_tokens=False) != student.encode(_PROBE, add_special_tokens=False):
        return "their vocabularies are the same, but they normalise or split text differently"
    return None
