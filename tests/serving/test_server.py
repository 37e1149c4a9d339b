"""Starting and stopping a server, its limits on load, and the kinds of models and adapters that it takes."""

import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx2
import openai
import pytest
import torch
from PIL import Image

import image_chats
import sat
from sat.cli import runner
from sat.errors import ConfigError, SatError, SatWarning
from sat.helpers import get_free_port
from sat.model.official import BertModel
from sat.serving import Server
from sat.serving.access import Listener, ServerSettings
from sat.serving.adapters import load_adapter
from serving.servers import EXITS, KEY, SECRET, Client, running, serve_arguments, wait_until
from support import byte_tokenizer, close, ids, python, tiny
from user_mixins import Changes

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
ENDLESS = {"model": "slow", "prompt": "a", "max_tokens": 4000, "extra_body": {"ignore_eos": True}, "stream": True}


@pytest.fixture(autouse=True)
def _no_key_of_the_users(monkeypatch):
    monkeypatch.delenv("SAT_API_KEY", raising=False)


@contextmanager
def in_process(models, **settings):
    with Server(models, port=0, **settings) as server:
        yield Client(server.url)


def is_refused(client):
    with suppress(ConnectionRefusedError, ConnectionResetError), client.connect():
        return False
    return True


def finish_after(client, number):
    """Signal a server in the middle of a stream, and return the text that the stream comes to."""
    stream = client.openai.completions.create(**ENDLESS | {"max_tokens": 30, "temperature": 0})
    first = next(stream)
    client.process.send_signal(number)
    wait_until(lambda: is_refused(client))
    return "".join(chunk.choices[0].text for chunk in (first, *stream))


# Starting


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "needs an API key"),
        (["--port", "65536"], "port must be between"),
        (["--allowed-hosts", "http://llm.example"], "no scheme or port"),
        (["--api-key-file", KEY], "--api-key-file cannot be read"),
        (["--adapter", "folder"], "NAME=FOLDER"),
        (["--adapter", "a=one", "--adapter", "a=two"], "Two models are named 'a'"),
        (["--max-rows", "0"], "max_rows must be at least 1"),
    ],
)
def test_a_wrong_flag_is_reported_before_the_model_is_looked_for(flags, message, capsys):
    assert runner.main(["serve", "./no-such-model", "--port", "0", *flags]) == 1
    error = capsys.readouterr().err
    assert message in error and KEY not in error


def test_a_port_in_use_and_a_missing_package_are_reported_first_too(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = ["serve", "./no-such-model", "--port", str(taken.getsockname()[1])]
        assert runner.main(arguments) == 1 and "Cannot listen on 127.0.0.1" in capsys.readouterr().err
        monkeypatch.setitem(sys.modules, "uvicorn", None)
        assert runner.main(arguments) == 1 and "sat-transformers[serve]" in capsys.readouterr().err


def test_the_help_imports_neither_torch_nor_the_web_packages():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['torch', 'fastapi', 'uvicorn', 'prometheus_client']))"
    result = python("-c", f"{blocked}; from sat.cli import main; main(['serve', '--help'])")
    assert result.returncode == 0 and "--max-queue" in result.stdout, result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_holds_one_word_and_beats_the_environment(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("SAT_API_KEY", "another")
    settings = ServerSettings(port=0, api_key_file=str(tmp_path / "key"))
    (tmp_path / "key").write_text(f" {KEY}\r\n\r\n", encoding)
    listener = Listener(settings)
    listener.socket.close()
    assert listener.api_key == KEY
    for text in ("", f"{KEY}\n{KEY}", f"{KEY}é"):
        (tmp_path / "key").write_text(text, encoding)
        with pytest.raises(ConfigError, match="must hold only the API key") as refused:
            Listener(settings)
        assert KEY not in str(refused.value)


def test_a_server_in_this_process_leaves_the_model_as_it_was(models):
    model, tokenizer = models["steer"], models["steer"].tokenizer
    with in_process(model) as client:
        assert httpx2.get(f"{client.url}/models").status_code == 200  # on loopback no key is needed
        answer = client.complete(model="model").choices[0].text
    assert model.tokenizer is tokenizer and answer == model.generate("Hello", max_new_tokens=16) and is_refused(client)
    for wrong, settings, message in (((model, None), {}, "Pass a model"), (model, {"max_row": 1}, "'max_rows'")):
        with pytest.raises(ConfigError, match=message):
            Server(wrong, port=0, **settings)
    with pytest.raises(ConfigError, match="no tokenizer"):
        Server(tiny(), port=0)


# Load


def test_a_full_queue_is_a_429_until_a_client_leaves(models):
    with in_process({"slow": models["slow"]}, max_rows=1, max_queue=1) as client, ThreadPoolExecutor(1) as pool:
        with client.openai.completions.create(**ENDLESS):
            waiting = pool.submit(client.complete, model="slow", max_tokens=1)
            client.wait_for("sat_waiting_jobs", 1)
            with pytest.raises(openai.RateLimitError) as refused:
                client.complete(model="slow")
            assert refused.value.response.headers["retry-after"] == "1"
        assert waiting.result().usage.completion_tokens == 1
        with pytest.raises(openai.BadRequestError, match="limit of 1"):  # no later try could succeed
            client.complete(["a", "b"], "slow")


def test_the_bodies_in_memory_are_bounded(models):
    def status():
        return client.http.post("/v1/completions", json={}).status_code

    with in_process(models["org/base"], max_body_mb=1 / 64) as client:
        with ExitStack() as stack:
            for _ in range(16):
                connection = stack.enter_context(client.connect())
                connection.sendall(client.head("/v1/completions", None) + b"4000\r\n" + b" " * 0x4000)
            wait_until(lambda: status() == 429)
        wait_until(lambda: status() == 400)


def test_a_client_that_stalls_is_dropped(models):
    with in_process(models["org/base"], client_timeout=0.1) as client:
        head = client.head("/v1/completions", 10)
        for sent, answer in ((b"", b""), (head[:20], b""), (head + b"{", b"HTTP/1.1 408")):
            with client.connect() as connection, connection.makefile("rb") as received:
                connection.sendall(sent)
                assert received.read()[:12] == answer


@pytest.mark.slow
def test_a_client_that_does_not_read_cannot_keep_the_server_from_stopping(models):
    body = json.dumps({"model": "model", "prompt": ["a" * 2000] * 16, "echo": True, "logprobs": 20, "max_tokens": 0})
    with ExitStack() as connections, in_process(models["org/base"], client_timeout=1) as client:
        connections.enter_context(client.connect()).sendall(client.head("/v1/completions", len(body)) + body.encode())
        wait_until(lambda: client.metric("sat_prompt_tokens_total"))


# Stopping


def test_stopping_refuses_new_clients_and_finishes_a_running_request(models):
    with ThreadPoolExecutor(1) as pool, Server({"slow": models["slow"]}, port=0) as server:
        client = Client(server.url)
        stream = client.openai.completions.create(**ENDLESS | {"max_tokens": 20, "logprobs": 0})
        stopped = pool.submit(server.stop)
        wait_until(lambda: is_refused(client))
        assert len(list(stream)) == 20 and stopped.result() is None


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_a_running_request_finish(saved, tmp_path, number):
    with running(tmp_path / "log", *serve_arguments(saved[0], "slow")) as client:
        assert finish_after(client, number) == saved[1]["org/base"].generate("a", max_new_tokens=30, eos_token_id=[])
        assert client.process.wait(60) == 0


@pytest.mark.slow
def test_a_second_ctrl_c_ends_running_requests(saved, tmp_path):
    with running(tmp_path / "log", *serve_arguments(saved[0], "slow")) as client:
        stream = client.openai.completions.create(**ENDLESS)
        client.process.send_signal(signal.SIGINT)
        wait_until(lambda: is_refused(client))
        client.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="was stopped"):
            list(stream)
        assert client.process.wait(60) == 0


def test_if_the_scheduler_dies_requests_fail_and_the_server_raises(models, capsys):
    with pytest.raises(SatError, match="server has failed"), in_process(models) as client:
        stream = client.openai.completions.create(**ENDLESS)
        with pytest.raises(openai.InternalServerError):
            client.complete(EXITS, "faulty")
        with pytest.raises(openai.APIError, match="has failed"):
            list(stream)
    log = capsys.readouterr().err
    assert "SystemExit" in log and SECRET not in log


@pytest.mark.slow
def test_if_the_scheduler_dies_the_process_exits_with_an_error(saved, tmp_path):
    with running(tmp_path / "log", *serve_arguments(saved[0], "faulty")) as client:
        with pytest.raises(openai.InternalServerError):
            client.complete(EXITS, "faulty")
        assert client.process.wait(60) == 1


# Kinds of models


@pytest.mark.filterwarnings("ignore:The model came with no modules.json")
def test_a_model_without_a_template_cannot_chat_and_an_encoder_only_embeds():
    models = {"plain": tiny(vocab_size=257), "encoder": tiny(BertModel, vocab_size=257)}
    for model in models.values():
        model.tokenizer = byte_tokenizer()
    with in_process(models) as client:
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.chat(model="plain")
        with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
            client.complete(model="encoder")
        assert client.complete(model="plain").choices
        vector = client.openai.embeddings.create(model="encoder", input="a text").data[0].embedding
    close(torch.tensor(vector), models["encoder"].embed("a text"))


def test_an_encoder_decoder_completes_and_cannot_score_its_prompt(published):
    model = sat.AutoModel.from_pretrained(published("t5"))[0]
    model.tokenizer = byte_tokenizer()
    with in_process({"org/base": model}) as client:
        assert client.complete("abc", max_tokens=6).choices[0].text == model.generate("abc", max_new_tokens=6)
        with pytest.raises(openai.BadRequestError):
            client.complete("abc", echo=True, logprobs=1)


def test_a_bias_for_a_token_that_has_no_logit_is_a_400_also_if_a_hook_embeds_the_ids():
    model = tiny(vocab_size=256)
    model.tokenizer = byte_tokenizer()
    model.add_mixin("steer", Changes("steer", "word_embedding_forward", "tokenwise"))
    with in_process({"org/base": model}) as client, pytest.raises(openai.BadRequestError, match="from 0 to 255"):
        client.complete(logit_bias={"256": 1})


def test_images_come_inline_and_no_url_or_path_is_opened(tmp_path):
    def asking(*urls, **more):
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]} | more]

    model = sat.AutoModel.from_pretrained(image_chats.saved("idefics3", tmp_path))[0]
    picture, path = image_chats.picture(1), str(tmp_path / "picture.png")
    picture.save(path)
    inline = image_chats.data_url(picture)
    expected = model.generate([image_chats.user(picture, "What?")], max_new_tokens=8)
    with in_process({"org/base": model}) as client, socket.create_server(("127.0.0.1", 0)) as bystander:
        assert client.chat(asking(inline)).choices[0].message.content == expected
        url = f"http://127.0.0.1:{bystander.getsockname()[1]}/picture.png"
        thin, huge = (image_chats.data_url(Image.new("1", size)) for size in ((1, 201), (7100, 7100)))
        sources = (url, path, f"file://{path}", "data:image/png;base64,AAAA", "data:,text", thin)
        wrong = [(asking(source), "messages[0].content[0].image_url.url") for source in sources]
        wrong += [(asking(**{key: path}), f"messages[0].{key}") for key in ("image", "images", "image_url")]
        wrong += [([{"role": "user", "content": [{"type": "image", "image": path}]}], "messages[0].content[0].type")]
        wrong += [(chat, "messages") for chat in (asking(*[inline] * 9), asking(huge), asking(inline[:222]))]
        for messages, param in wrong:
            with pytest.raises(openai.BadRequestError) as refused:
                client.chat(messages)
            assert refused.value.param == param
        with pytest.raises(openai.BadRequestError, match="nothing is fetched"):
            client.chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": {"$ref": url}}})
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()


# Adapters


def storages(model):
    tensors = (*model.parameters(), *model.buffers())
    return {tensor.data_ptr() for tensor in tensors if tensor.dim() == 2}


@pytest.mark.parametrize("quantize", [None, 8])
@pytest.mark.parametrize("kind", ["mixin", "peft", pytest.param("run", marks=pytest.mark.slow)])
def test_an_adapter_of_any_kind_shares_the_weights_and_computes_as_it_does_alone(saved, tmp_path, kind, quantize):
    folder, source = saved[0], tmp_path / kind
    if kind == "run":
        (tmp_path / "text.txt").write_text("Some text to learn. " * 20)
        config = {"model": str(folder / "base"), "train_data": str(tmp_path / "text.txt"), "save": str(source)}
        sat.train(config | {"mixins": {"lora": {"class": "LoraMixin"}}, "seq_length": 16, "train_iters": 2, "lr": 0.1})
    else:
        saved[1]["lora"].save_mixin("lora", source, format="peft" if kind == "peft" else "safetensors")
    base, alone = (sat.AutoModel.from_pretrained(place, quantize=quantize)[0] for place in (folder / "base", source))
    before = base(ids())[0]
    model = load_adapter(base, str(source), quantize=quantize)
    close(model(ids())[0], alone(ids())[0])
    assert storages(base) <= storages(model) and torch.equal(base(ids())[0], before)
    assert not torch.allclose(model(ids())[0], before, atol=1e-3)


def test_an_adapter_brings_its_template_and_another_model_is_said_not_to_share(saved, tmp_path):
    model = sat.AutoModel.from_pretrained(saved[0] / "lora")[0]
    model.tokenizer.chat_template = "{{ messages[0].content }}"
    model.save_mixin("lora", tmp_path / "adapter")
    base = saved[1]["org/base"]
    assert load_adapter(base, str(tmp_path / "adapter")).tokenizer.chat_template == model.tokenizer.chat_template
    assert base.tokenizer.chat_template != model.tokenizer.chat_template
    tiny().save_pretrained(tmp_path / "other")
    with pytest.warns(SatWarning, match="memory of its own"):
        load_adapter(base, str(tmp_path / "other"))


def answers_of(client, names):
    with ThreadPoolExecutor(len(names)) as pool:
        return list(pool.map(lambda name: client.complete(model=name).choices[0].text, names))


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_server_answers_as_each_quantised_model_alone(saved, tmp_path, bits):
    names = ["lora", "steer", "stateful"]
    with running(tmp_path / "log", *serve_arguments(saved[0], *names), "--quantize", bits) as client:
        answers = answers_of(client, ["org/base", *names])
    alone = [sat.AutoModel.from_pretrained(saved[0] / name, quantize=bits)[0] for name in ("base", *names)]
    assert answers == [model.generate("Hello", max_new_tokens=16) for model in alone]


@pytest.mark.slow
def test_two_ranks_answer_as_one_process_and_finish_after_sigterm(saved, tmp_path):
    (folder, models), names = saved, ["lora", "steer", "stateful", "slow", "faulty"]
    launcher = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", get_free_port()]
    with running(tmp_path / "log", *serve_arguments(folder, *names), launcher=[*launcher, "--nproc-per-node", 2]) as c:
        assert answers_of(c, names) == [models[name].generate("Hello", max_new_tokens=16) for name in names]
        sampled = c.complete(temperature=1, seed=3, extra_body={"regex": "[a-z]{9}"}).choices[0].text
        assert sampled == models["org/base"].generate("Hello", temperature=1, seed=3, regex="[a-z]{9}")
        strict = {"type": "function", "function": {"name": "f", "strict": True}}
        assert c.chat(tools=[strict]).usage.prompt_tokens > 100
        with c.openai.completions.create(**ENDLESS):
            c.wait_for("sat_running_rows", 1)
        c.wait_for("sat_running_rows", 0)
        assert finish_after(c, signal.SIGTERM) == models["org/base"].generate("a", max_new_tokens=30, eos_token_id=[])
        c.process.wait(60)
    assert "sat: error" not in c.log.read_text() and c.log.read_text().count("Listening on") == 1
