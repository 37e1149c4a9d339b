"""Reward models: `task: reward`, which trains one on comparisons, and scoring responses with one or a classifier."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

from sat.data_utils import Stream, collate
from sat.data_utils.conversations import Conversation, placed
from sat.data_utils.preferences import AnswerEncoder
from sat.data_utils.prompts import ChatPrompt
from sat.errors import ConfigError, DataError, InputError, listing, warn
from sat.model.base_model import BaseModel
from sat.model.image_tokens import image_input_of
from sat.model.mixins import RewardHeadMixin, ScoreHeadMixin
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.settings import for_config
from sat.mpu.eval_mode import evaluating
from sat.rlhf.config import RewardConfig
from sat.rlhf.maths import pairwise_loss
from sat.rlhf.pairs import Batch, PairsTask, ranking_metrics
from sat.rlhf.reward_functions import Prompt
from sat.rlhf.roles import PublishedScoreMixin, classifier_weight, is_classifying_decoder, load_model
from sat.tokenization.chat_format import ChatFormat
from sat.tokenization.messages import normalize_messages
from sat.training import Passage

# Training a reward model


class RewardTask(PairsTask):
    """Trains the side head `score` to give the chosen answer the higher score, with the Bradley-Terry loss."""

    name = "reward"
    takes_tokens_on_host = True
    config_class = RewardConfig
    last_turn_only = True

    def __init__(self, config: RewardConfig) -> None:
        super().__init__(config)
        #: The head's gain during training. Normalising after the last step gives the head another, but if the run is
        #: then extended, the loss must go on with this one.
        self._training_gain: float | None = None
        self._has_started = False

    def model_settings(self, cls: type[BaseModel], stored: Mapping[str, Any]) -> dict[str, Any]:
        head = for_config(cls, stored).get("task_head", getattr(cls.config_class, "task_head", None))
        has_task_head = "num_labels" in cls.head_settings and not (head == "causal_lm" or cls.part_names)
        return {"task_head": "none"} if has_task_head else {}

    def load_stored_model(
        self, stored: StoredCheckpoint, changes: dict[str, Any], load: Callable[..., BaseModel]
    ) -> BaseModel:
        """Load the checkpoint. A decoder that classifies with one output goes on training that head, as `score`."""
        model = super().load_stored_model(stored, changes, load)
        is_scorer = is_classifying_decoder(type(model), stored.settings) and stored.settings["num_labels"] == 1
        origin = model.provenance.origin  # `sat data` loads no weights
        if is_scorer and origin is not None and "score" not in model.mixins:
            head = RewardHeadMixin(model.config.hidden_size)
            model.add_mixin("score", head)
            classifier_weight(stored).copy_to(head.linear.weight.detach())
            loaded = origin.loaded | {f"mixins.score.{name}" for name in head.state_dict()}
            model.provenance.origin = dataclasses.replace(origin, loaded=loaded, unused=())
        return model

    def prepare_model(self, model: BaseModel) -> list[str]:
        reads_text = model.predicts_tokens or "num_labels" in model.head_settings
        if model.part_names or model.config.is_decoder or not reads_text:
            raise ConfigError(f"task: reward reads text with one transformer, which {type(model).__name__} does not.")
        if "score" not in model.mixins:
            pooling = "last" if model.config.is_causal else "first"
            model.add_mixin("score", RewardHeadMixin(model.config.hidden_size, pooling))
        head = model.mixins["score"]
        if not isinstance(head, RewardHeadMixin):
            raise ConfigError(
                f"The model's head 'score' is a {type(head).__name__}, not a RewardHeadMixin. "
                "Call model.del_mixin('score') to get a new head."
            )
        if self.response_prefix:
            head.set_argument("response_prefix", self.response_prefix)
        self._head, self.response_prefix = head, head.response_prefix
        return ["score"]

    def open_data(self, model: BaseModel) -> None:
        super().open_data(model)
        datasets = self.datasets["train"]
        if self.config.reference_data is not None:
            datasets = [self.dataset(self.config.reference_data, (0.0, 1.0), model)]
        self._reference_pairs = Stream(datasets, seed=self.config.seed)

    def passages(self, sample: Any) -> list[Passage]:
        """Mark no token as trained, since each side is read whole and gets one score."""
        return [Passage(side.input_ids, title=f"{side.title}, scored as a whole") for side in super().passages(sample)]

    def loss(self, model: BaseModel, batch: Batch) -> tuple[torch.Tensor, dict[str, Any]]:
        scores = _pair_scores(model, batch) * ((self._training_gain or 1.0) / self._head.gain.float())
        losses = pairwise_loss(scores[0], scores[1], self.config.label_smoothing)
        return (losses * batch["real"]).sum(), ranking_metrics(scores, batch["real"])

    def reached(self, step: int) -> None:
        """Normalise the scores before a run's first step and after its last, but not on resuming a finished run."""
        is_new_run = self._training_gain is None
        has_just_finished = self._has_started and step == self.run.steps
        if self.config.normalize and (is_new_run or has_just_finished):
            self._normalize()
        if is_new_run:
            self._training_gain = float(self._head.gain)
        self._has_started = True

    def finish_early(self) -> None:
        if self.config.normalize:
            self._normalize()

    def _normalize(self) -> None:
        """Set the head's gain and offset so that the reference answers' scores have mean 0 and standard deviation 1."""
        config, layout, head = self.config, self.run.layout, self._head
        head.gain.fill_(1)
        head.offset.zero_()
        positions = range(min(config.reference_pairs, self._reference_pairs.epoch_size))
        size = config.eval_batch_size or config.batch_size
        num_sides = 2 if config.reference_answers == "both" else 1
        own = []
        for batch in self.read_batches(self._reference_pairs, positions, size, layout):
            own += self.run.infer(_pair_scores, batch.data)[:num_sides, : batch.count].flatten().tolist()

        # Sorted, so that the sums are the same in every layout.
        scores = torch.tensor(sorted(x for part in layout.data.gather_objects(own) for x in part), dtype=torch.float64)
        std, mean = torch.std_mean(scores, correction=0)
        if not std > 1e-6 * scores.abs().max():
            self.run.say(f"The {len(scores)} reference answers do not differ in score, so only their mean is set.")
            std = torch.ones_like(mean)
        head.gain.fill_(1 / std)
        head.offset.fill_(-mean / std)

    def state_dict(self) -> dict[str, Any]:
        return {"gain": self._training_gain}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._training_gain = state["gain"]


def _pair_scores(model: BaseModel, batch: Batch) -> torch.Tensor:
    """Return the score of each answer: [2, pairs], the chosen first."""
    return model.side_heads(batch["input_ids"], attention_mask=batch["attention_mask"])["score"].view(2, -1)


# Scoring with one


def score(
    model: BaseModel | str | os.PathLike[str],
    prompts: Sequence[Prompt],
    responses: Sequence[str],
    *,
    label: str | int | None = None,
    output: Literal["probability", "logit"] = "probability",
    batch_size: int = 32,
) -> list[float]:
    """Return the reward that PPO would get for each prompt and its response.

    Args:
        model: A reward model or a sequence classifier, or the name or folder of one.
        label: For a classifier, the class to score (default: the one called "positive").
        output: For a classifier with several classes, whether to return that class's probability or its logit.
    """
    if isinstance(prompts, str) or isinstance(responses, str) or len(prompts) != len(responses):
        raise InputError("score takes a list of prompts, and a list of as many responses.")
    if not isinstance(model, BaseModel):
        model = load_model(model)
    scorer, device = Scorer(model, label, output), model.first_weight().device
    scores = []
    with evaluating(model), torch.no_grad():
        for start in range(0, len(prompts), batch_size):
            batch = scorer.encode(prompts[start : start + batch_size], responses[start : start + batch_size])
            scores += scorer({key: tensor.to(device) for key, tensor in batch.items()}).tolist()
    return scores


class Scorer:
    """Scores text with a reward model or a classifier, in that model's own tokenizer: `scorer(scorer.encode(...))`."""

    def __init__(self, model: BaseModel, label: str | int | None, output: str) -> None:
        self._model, self._output = model, output
        head = dict(model.mixins.items()).get("score")
        self._has_side_head = isinstance(head, ScoreHeadMixin)
        self._is_published = isinstance(head, PublishedScoreMixin)
        if isinstance(head, ScoreHeadMixin):
            head_settings, self._num_classes = vars(head), head.linear.out_features
        elif getattr(model.config, "task_head", None) == "sequence_classification":
            head_settings = vars(model.config)
            self._num_classes = head_settings["num_labels"]
        else:
            raise ConfigError(
                f"This {type(model).__name__} has no head that scores a text. Train one with task: reward, or name a "
                "sequence classifier."
            )
        if model.tokenizer is None:
            raise ConfigError("The reward model has no tokenizer. Put its tokenizer.json in its folder.")
        self._class = _class_index(label, head_settings.get("label_names") or (), self._num_classes)
        self._is_multi_label = head_settings.get("problem_type") == "multi_label_classification"
        self._response_prefix = head_settings.get("response_prefix", "")
        self._max_length = model.longest_input() or 1 << 30
        self._encoder = AnswerEncoder(model.tokenizer, self._max_length, image_input_of(model) is not None)
        self._chat_format = ChatFormat(model.tokenizer)

    def encode(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> dict[str, torch.Tensor]:
        """Tokenize each prompt with its response, and pad into `input_ids` and `attention_mask` [batch, length]."""
        was_trained_here = self._has_side_head and self._num_classes == 1 and not self._is_published
        encode = self._encode_as_in_training if was_trained_here else self._encode_as_transformers
        rows = []
        for prompt, response in zip(prompts, responses, strict=True):
            ids, full_length = encode(prompt, response)
            if full_length > self._max_length:
                warn(
                    f"The reward model reads {self._max_length} tokens, so it misses part of the longer texts, the "
                    "prompt first."
                )
            rows.append({"input_ids": ids})
        return collate(rows, max(0, self._model.config.pad_token_id or 0))

    def _encode_as_in_training(self, prompt: Prompt, response: str) -> tuple[list[int], int]:
        """Tokenize as `task: reward` does. Returns the ids, cut to fit, and their number before cutting."""
        if prompt and isinstance(prompt, str) and not response[:1].isspace():
            response = self._response_prefix + response
        try:
            whole = self._encoder.encode_whole(_conversation(prompt, response))
        except DataError:  # a policy may write what training data must not, such as reasoning that is switched off
            if isinstance(prompt, str):
                raise
            return self._encode_as_transformers(prompt, response)
        return list(self._encoder.fitted([whole])[0][0]), len(whole[0])

    def _encode_as_transformers(self, prompt: Prompt, response: str) -> tuple[list[int], int]:
        """Tokenize as transformers' classifiers do. Returns the ids, cut to fit, and their number before cutting."""
        tokenizer = self._model.tokenizer
        if isinstance(prompt, str):
            ids = tokenizer.encode(prompt + response)
        elif tokenizer.chat_template:
            chat = _conversation(prompt, response)
            text = self._chat_format.render(chat.messages, chat.tools, chat.template_args)
            ids = tokenizer.encode(text, add_special_tokens=False)
        else:
            ids = tokenizer.encode("".join(f"{turn.get('content') or ''}\n" for turn in prompt) + response)
        # transformers scores a decoder at its last token that is not the pad token, which may be the end token too.
        while self._is_published and ids[-1:] == [self._model.config.pad_token_id]:
            ids = ids[:-1]
        ids = list(ids) or [tokenizer.eos_token_id or 0]
        if len(ids) > self._max_length:  # keep the first token, such as [CLS], and the end
            return ids[:1] + ids[1 - self._max_length :], len(ids)
        return ids, len(ids)

    def __call__(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return the score of each row of an encoded batch: [batch]."""
        model: Any = self._model
        logits = model.side_heads(**batch)["score"] if self._has_side_head else model(**batch)[0]
        scores = logits.float().view(len(logits), self._num_classes)
        if self._num_classes > 1 and self._output == "probability":
            scores = scores.sigmoid() if self._is_multi_label else scores.softmax(-1)
        return scores[:, self._class]


def _conversation(prompt: Prompt, response: str) -> Conversation:
    """Return a prompt with its response, as the conversation that a side of a preference pair would be."""
    place, answer = "The reward model", {"role": "assistant", "content": response}
    if isinstance(prompt, str) or not prompt:
        return Conversation(
            ({"role": "user", "content": prompt or ""}, answer), (False, True), style="text", place=place
        )
    with placed(place):
        messages = (*normalize_messages(prompt, "prompt"), answer)
    learnt = (False,) * len(prompt) + (True,)
    if isinstance(prompt, ChatPrompt):
        return Conversation(messages, learnt, prompt.tools, prompt.template_args, place=place)
    return Conversation(messages, learnt, place=place)


def _class_index(label: str | int | None, names: Sequence[str], count: int) -> int:
    """Return the index of the class `label`, which is a name or a number, among `count` classes."""
    if count == 1 and label is None:
        return 0
    wanted = str("positive" if label is None else label).casefold()
    known = [name.casefold() for name in names]
    if wanted in known:
        return known.index(wanted)
    if wanted.isdecimal() and int(wanted) < count:
        return int(wanted)
    choices = f"one of {listing(names)}" if names else f"a number from 0 to {count - 1}"
    raise ConfigError(f"The reward model has no class {wanted!r}. Set reward_label to {choices}.")
