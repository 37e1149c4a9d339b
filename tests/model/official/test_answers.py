"""The heads for answers and for choices: their losses, and `model.answer`."""

import peft
import pytest
import tokenizers
import torch

from families import CASES
from sat import AutoModel, BaseMixin, non_conflict
from sat.errors import InputError
from sat.model import BertModel
from sat.model.mixins import LoraMixin
from sat.tokenization import Tokenizer
from support import close, randomize, tiny

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "who", "?", "and", "ada", "love", "##lace", "cafe", *"abcdefgh"]


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


@pytest.fixture
def tokenizer(tmp_path):
    tokenizers.BertWordPieceTokenizer({word: i for i, word in enumerate(WORDS)}).save(str(tmp_path / "tokenizer.json"))
    return Tokenizer.from_folder(tmp_path)


@pytest.mark.parametrize("name", ["bert-answers", "modernbert-answers", "bart-answers"])
def test_the_loss_equals_transformers_and_skips_an_answer_that_was_cut_off(name, published):
    case, ours = CASES[name], load(published(name))
    theirs, inputs = case.cls.from_pretrained(published(name)), case.inputs(padded=False)
    span = {"start_positions": torch.tensor([2, 5]), "end_positions": torch.tensor([4, 99])}
    labels, expected = torch.stack(list(span.values()), 1), theirs(**inputs, **span).loss
    close([ours(**inputs, **span).loss, ours.loss(**inputs, labels=labels)], [expected] * 2, 1e-4)

    padded = case.inputs()
    alone = {key: value[1:, :9] for key, value in padded.items()}
    skips_first = torch.tensor([[-100, -100], [5, 7]])
    close(ours(**padded, labels=skips_first).loss, ours.loss(**alone, labels=skips_first[1:]), 1e-4)
    with pytest.raises(InputError, match=r"first and the last position.*\[2, 2\]"):
        ours.loss(**inputs, labels=torch.tensor([1, 2]))


def test_the_loss_of_a_choice_equals_transformers(published):
    case, labels = CASES["bert-choices"], torch.tensor([1, 0, 1])
    ours, theirs = load(published("bert-choices")), case.cls.from_pretrained(published("bert-choices"))
    expected = theirs(**case.inputs(), labels=labels).loss
    close([ours(**case.inputs(), labels=labels).loss, ours.loss(**case.inputs(), labels=labels)], [expected] * 2, 1e-4)
    with pytest.raises(InputError, match=r"\[batch, choices, length\]"):
        ours(torch.tensor([[5, 6]]))


def test_the_answer_is_the_best_of_all_spans_of_the_context(published, tokenizer):
    ours, theirs = load(published("bert-answers")), CASES["bert-answers"].cls.from_pretrained(published("bert-answers"))
    ours.tokenizer, questions, contexts = tokenizer, ["who?", "a b c ?"], ["a b c d e f g h", "h g f e"]
    for found, question, context in zip(
        ours.answer(questions, contexts, max_answer_tokens=3), questions, contexts, strict=True
    ):
        output, words = theirs(**tokenizer(question, context)), context.split()
        kept = [0, *range(-len(words) - 1, -1)]
        starts, ends = (logits[0, kept].softmax(0)[1:].tolist() for logits in (output.start_logits, output.end_logits))
        spans = [(first, last) for first in range(len(words)) for last in range(first, min(first + 3, len(words)))]
        first, last = max(spans, key=lambda span: starts[span[0]] * ends[span[1]])
        assert found.text == " ".join(words[first : last + 1]) == context[found.start : found.end]
        assert found.score == pytest.approx(starts[first] * ends[last], rel=1e-3)


class PointsAtAda(BaseMixin):
    """Gives the logits of a model that knows the answer, and that points at the first token where it is absent."""

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        self.ids = input_ids
        return old_impl(input_ids, **kw_args)

    def final_forward(self, hidden_states, **kw_args):
        marks = torch.stack([self.ids == WORDS.index("ada"), self.ids == WORDS.index("##lace")], -1)
        return 20.0 * marks + 10.0 * (self.ids == WORDS.index("[CLS]"))[..., None]


@pytest.mark.parametrize("before", [0, 7, 9, 11, 200, 400])
@pytest.mark.quick_cases(3)
def test_a_long_context_is_read_in_windows_and_the_text_keeps_its_spelling(before, tokenizer):
    model = tiny(BertModel, task_head="question_answering")
    model.tokenizer = tokenizer
    model.add_mixin("oracle", PointsAtAda(), replaces="bert-final")
    context = "Café " * before + "Ada  Lovelace" + " and" * (400 - before)
    found = model.answer("Who?", context, max_length=15)
    assert (found.text, found.start) == ("Ada  Lovelace", 5 * before) and found.score > 0.99


def test_bad_calls_are_explained(tokenizer):
    with pytest.raises(InputError, match="task_head='question_answering'"):
        tiny(BertModel).answer("who?", "a")
    model = tiny(BertModel, task_head="question_answering")
    model.tokenizer = tokenizer.backend
    with pytest.raises(InputError, match="no tokenizer of sat's"):
        model.answer("who?", "a")
    model.tokenizer = tokenizer
    assert len(model.answer("who?", ["a", "b"])) == 2 and model.answer([], []) == []
    for arguments, message in (
        (("who?", " "), "Context 0 is empty"),
        (("who " * 600, "a"), "Question 0 alone fills"),
        ((["a"], ["a", "b"]), "1 questions and 2 contexts"),
        (("who?", None), "a string or a list"),
        (("who?", ["a", "\ud800"]), "Question 1 or its context is not valid Unicode"),
    ):
        with pytest.raises(InputError, match=message):
            model.answer(*arguments)
    for name, value in (("max_answer_tokens", None), ("max_length", 10.5), ("max_length", 10**6)):
        with pytest.raises(InputError, match=f"{name} is {value}"):
            model.answer("who?", "a", **{name: value})


@pytest.mark.slow
def test_a_peft_adapter_for_answers_goes_both_ways(published, tmp_path):
    case, base = CASES["distilbert-answers"], published("distilbert-bare")
    theirs = peft.get_peft_model(
        case.cls.from_pretrained(base), peft.LoraConfig(r=2, task_type="QUESTION_ANS", target_modules=["q_lin", "lin1"])
    )
    randomize(theirs, 5, trainable_only=True).eval().save_pretrained(tmp_path / "theirs")
    close(case.ours(load(tmp_path / "theirs"), case.inputs()), case.theirs(theirs, case.inputs()), 2e-4)

    ours = load(base, task_head="question_answering", _new=())
    ours.add_mixin("lora", LoraMixin(r=2))
    randomize(ours.train_only("lora", "bert-final"), trainable_only=True).save_mixin("lora", tmp_path / "ours", "peft")
    theirs = peft.AutoPeftModelForQuestionAnswering.from_pretrained(tmp_path / "ours")
    close(case.theirs(theirs, case.inputs()), case.ours(ours, case.inputs()), 2e-4)
