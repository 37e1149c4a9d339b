"""The scheduler without HTTP: its queue, its rows, cancelling and stopping."""

import queue
import threading

import pytest
import torch

from sat import AutoModel, BaseMixin
from sat.errors import ContextLengthError, InputError
from sat.model import BertModel, BloomModel
from sat.serving.scheduler import QueueFullError, Scheduler, SchedulerSettings
from support import byte_tokenizer, close, tiny
from user_mixins import Changes, Recurrence

ENDLESS = {"eos_token_id": [], "max_new_tokens": 12}
pytestmark = pytest.mark.filterwarnings("ignore:Generating without the KV cache", "ignore:The model came with no")


class NoCache(BaseMixin):
    cacheable = False


@pytest.fixture
def models():
    base, encoder = tiny(vocab_size=257), tiny(BertModel, vocab_size=257)
    base.tokenizer = encoder.tokenizer = byte_tokenizer()
    stateful, slow = base.fork(), base.fork()
    stateful.add_mixin("recurrence", Recurrence())
    slow.add_mixin("slow", NoCache())
    return {"base": base, "stateful": stateful, "slow": slow, "encoder": encoder}


def submit(scheduler, events, name, prompt="Hello", **options):
    job = scheduler.generation(name, prompt, ENDLESS | options, stream=True)
    job.listener = lambda update: events.append((job, update, scheduler.stats()))
    scheduler.submit([job])
    return job


def finish(scheduler):
    scheduler.stop()
    scheduler.run()


def text_of(job, events):
    return "".join(delta.text for own, update, _ in events if own is job for delta in update.deltas)


def test_jobs_wait_for_rows_in_their_order_and_stopping_finishes_them(models):
    scheduler, events = Scheduler(models, SchedulerSettings(max_rows=3, max_queue=6)), []
    names = ["base", "stateful"] * 3
    jobs = [submit(scheduler, events, name, "Hello " * (1 + number)) for number, name in enumerate(names)]
    with pytest.raises(QueueFullError, match="At most 6"):
        submit(scheduler, events, "base")
    finish(scheduler)
    assert max(stats.running_rows for _, _, stats in events) == 3 and scheduler.stats()[:3] == (0, 0, 0)
    assert set(list(dict.fromkeys(job for job, _, _ in events))[:3]) == set(jobs[:3])
    for job in jobs:
        assert text_of(job, events) == models[job.model].generate(job.order.prompt, **ENDLESS)
        assert [update.is_last for own, update, _ in events if own is job].count(True) == 1
    with pytest.raises(QueueFullError, match="shutting down"):
        submit(scheduler, events, "base")


def test_a_slow_model_takes_one_job_at_a_time_and_holds_up_no_other(models):
    scheduler, events = Scheduler(models, SchedulerSettings(max_rows=2)), []
    first, second, other = (submit(scheduler, events, name) for name in ("slow", "slow", "base"))
    finish(scheduler)
    order = [job for job, _, _ in events]
    assert order.index(other) < 3 and first not in order[order.index(second) :]
    assert "'slow' is not cacheable" in scheduler.notes["slow"] and scheduler.notes["base"] == "batched"


def test_a_cancelled_job_frees_its_row_whether_it_runs_or_waits(models):
    scheduler, events = Scheduler(models, SchedulerSettings(max_rows=1)), []
    running, waiting, last = (submit(scheduler, events, "base") for _ in range(3))
    heard = []
    running.listener = lambda update: (heard.append(update), scheduler.cancel(running), scheduler.cancel(waiting))
    finish(scheduler)
    assert len(heard) == 1 and {job for job, _, _ in events} == {last}
    assert text_of(last, events) == models["base"].generate("Hello", **ENDLESS) and scheduler.stats()[:3] == (0, 0, 0)


def test_an_idle_scheduler_wakes_for_embeddings(models):
    scheduler, updates = Scheduler(models, SchedulerSettings(chunk_tokens=16)), queue.Queue()
    thread = threading.Thread(target=scheduler.run)
    thread.start()
    texts = ["a", "bb", "c" * 40, "dd", "e" * 7]
    job = scheduler.embedding("encoder", texts)
    job.listener = updates.put
    scheduler.submit([job])
    update = updates.get(timeout=60)
    scheduler.stop()
    thread.join()
    close(torch.tensor(update.embeddings), models["encoder"].embed(texts))
    assert job.prompt_tokens == sum(map(len, texts)) and not scheduler.generates("encoder")


def test_what_cannot_run_is_refused_before_it_waits(models):
    scheduler = Scheduler(models, SchedulerSettings(max_rows=2))
    with pytest.raises(ContextLengthError, match="Text 1 has 49 tokens"):
        scheduler.embedding("encoder", ["a", "b" * 49])
    for name, prompt, options, message in [
        ("encoder", "a", {}, "only gives embeddings"),
        ("base", "a", {"temperature": 1.0, "num_return_sequences": 3}, "at most 2 samples"),
        ("base", [2**70], {}, "no token id"),
        ("base", [], {}, "empty"),
    ]:
        with pytest.raises(InputError, match=message):
            scheduler.generation(name, prompt, options, stream=False)


def test_a_model_without_a_context_length_is_given_one():
    model, events = tiny(BloomModel, vocab_size=257, max_sequence_length=0), []
    model.tokenizer = byte_tokenizer()
    with pytest.raises(ContextLengthError, match="8192"):
        Scheduler({"bloom": model}).generation("bloom", "a", {"max_new_tokens": 2**31 - 1}, stream=False)
    scheduler = Scheduler({"bloom": model}, SchedulerSettings(fallback_context=12))
    with pytest.raises(ContextLengthError, match="at most 12"):
        scheduler.embedding("bloom", ["a" * 13])
    job = submit(scheduler, events, "bloom", "Hello", max_new_tokens=None)
    finish(scheduler)
    assert text_of(job, events) == model.generate("Hello", eos_token_id=[], max_new_tokens=7)


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_a_prompt_that_is_too_long_for_an_encoder_is_refused_before_it_waits(family, published):
    model = AutoModel.from_pretrained(published(family))[0]
    scheduler, longest = Scheduler({"both": model}), model.encoder.longest_input() or 8192
    scheduler.generation("both", [5] * longest, {}, stream=False)
    with pytest.raises(ContextLengthError, match=f"context length of {longest}"):
        scheduler.generation("both", [5] * (longest + 1), {}, stream=False)


def test_an_id_that_no_token_has_is_refused_also_if_a_hook_embeds_the_ids(models):
    models["base"].add_mixin("steer", Changes("steer", "word_embedding_forward", "tokenwise"))
    with pytest.raises(InputError, match=r"no token id\. Use 0 to 256"):
        Scheduler({"base": models["base"]}).generation("base", [5, 257], {}, stream=False)
