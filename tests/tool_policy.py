"""A tiny policy that is made to write tool calls, and the tools and the reward of its runs."""

import itertools
import random
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from sat.rlhf import register_reward, register_tool
from sat.rlhf.rollouts import sample_responses
from sat.tokenization import Tokenizer
from support import byte_tokenizer, tiny

END = "<|end|>"
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}"
TEMPLATE += "{{ '<|assistant|>' if add_generation_prompt }}"
TOOL_RUN = {"task": "grpo", "model": "caller", "train_data": "numbers.txt", "tools": ["roll"], "reward": "luck"}
TOOL_RUN |= {"num_rollouts": 6, "num_generations": 3, "max_new_tokens": 150, "max_tool_tokens": 100, "seq_length": 2048}


@register_tool
def roll(sides: int) -> int:
    """Roll.

    Args:
        sides: Sides.
    """
    return random.randrange(sides)


@register_reward
def luck(prompts, responses):
    return [len(response) + len(response.messages[-2:][0]["content"]) / 7 for response in responses]


def write_caller(folder, tokenizer=None):
    """Write prompts, and a model whose template by default has no tools."""
    if tokenizer is None:
        tokenizer = Tokenizer(byte_tokenizer().backend, {"eos_token": "<|endoftext|>"})
        tokenizer = tokenizer.with_tokens([END, "<|user|>", "<|assistant|>"], special=True)
        tokenizer.chat_template = TEMPLATE
    model = tiny(vocab_size=len(tokenizer), max_sequence_length=4096, eos_token_id=tokenizer.eos_token_id)
    model.tokenizer = tokenizer
    model.save_pretrained(Path(folder) / "caller", overwrite=True)
    (Path(folder) / "numbers.txt").write_text("".join(f"Roll {7**number}.\n" for number in range(8)))


def call(arguments, name="roll"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def at_random(text, seed):
    """Answer, call a tool, or call it so that it raises. One prompt gets no call, so that its rank is done early."""
    draw = random.Random(seed)
    calls = [] if "Roll 49." in text else [call('{"sides": 1000}'), call('{"sides": 0}')]
    answers = [] if calls and "<tool_response>" not in text else ["a" * draw.randrange(1, 9)] * 2
    return draw.choice([*answers, *calls]) + END


@contextmanager
def scripted(write=at_random):
    """Make each turn's tokens those of `write(text so far, seed)`. Their log-probabilities are the model's own."""

    def sample(policy, queries, seeds, *others):
        tokenizer, steps = policy.tokenizer, itertools.count()
        turns = [write(tokenizer.decode(query), seed) for query, seed in zip(queries, seeds, strict=True)]
        turns = [tokenizer.encode(turn) if isinstance(turn, str) else turn for turn in turns]

        def draw(logits, temperature, draws):
            step, log_probs = next(steps), (logits / temperature).log_softmax(-1)
            tokens = torch.tensor([turn[min(step, len(turn) - 1)] for turn in turns])
            return tokens, log_probs.gather(1, tokens[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)

        with mock.patch("sat.rlhf.rollouts.draw_tokens", draw):
            return sample_responses(policy, queries, seeds, *others)

    with mock.patch("sat.rlhf.tool_episodes.sample_responses", sample):
        yield
