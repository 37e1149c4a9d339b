"""Models from a loopback hub, and one from the real hub."""

import json
import shutil

import pytest
from huggingface_hub import HfApi, hf_hub_download, scan_cache_dir

from sat.errors import ConfigError, DownloadError, ModelNotFoundError, SatWarning
from sat.resources import locate
from support import python

NAME = "org/model"
PLAIN = ["config.json", "tokenizer.json", "model.safetensors"]
CLUTTER = ["notes.md", "modeling.py", "tf_model.h5", "flax_model.msgpack", "onnx/config.json", "training_args.bin"]

COMPANIONS = [
    *("README.md", "LICENSE", "generation_config.json", "tokenizer.model", "tokenizer.model.v3", "[x].tiktoken"),
    *("processor_config.json", "additional_chat_templates/tool_use.jinja", "modules.json", "1_Pooling/config.json"),
]


def index(*shards):
    return json.dumps({"weight_map": {f"tensor{number}": shard for number, shard in enumerate(shards)}})


def named(*names):
    return {name: name for name in names}


FORMATS = [
    named("model.safetensors"),
    {
        "model.safetensors.index.json": index("a.safetensors", "b.safetensors"),
        **named("a.safetensors", "b.safetensors"),
    },
    named("pytorch_model.bin"),
    {"pytorch_model.bin.index.json": index("a.bin", "a.bin"), **named("a.bin")},
]


@pytest.mark.usefixtures("home")
class TestWhatIsFetched:
    @pytest.mark.parametrize("best", range(4))
    def test_one_weight_format(self, best, hub, files_in):
        small = named("config.json", "vocab.json", "merges.txt")
        hub.publish(small | named(*CLUTTER) | {key: text for files in FORMATS[best:] for key, text in files.items()})
        assert files_in(locate(NAME, weights=False)) == set(small)
        assert files_in(locate(NAME)) == {*small, *FORMATS[best]}

    def test_every_companion_file(self, hub, files_in):
        hub.publish([*PLAIN, *COMPANIONS, *CLUTTER, "onnx/tokenizer.json"])
        assert files_in(locate(NAME)) == {*PLAIN, *COMPANIONS}

    def test_a_model_card_alone_is_no_tokenizer(self, hub):
        hub.publish(["README.md"])
        with pytest.raises(ModelNotFoundError, match="none of model_config"):
            locate(NAME, weights=False)

    def test_the_frozen_weights_that_an_iteration_lists(self, hub, files_in):
        small = {"model_config.json": "{}", "latest": "2"}
        small["2/manifest.json"] = json.dumps({"frozen_files": ["frozen/a.safetensors"]})
        large = named("2/mp_rank_00_model_states.safetensors", "frozen/a.safetensors")
        hub.publish(small | large | named("frozen/b.safetensors"))
        assert files_in(locate(NAME, weights=False)) == set(small)
        folder = locate(NAME)
        assert files_in(folder) == {*small, *large}
        (folder / "frozen/a.safetensors").unlink()
        with pytest.raises(DownloadError, match="lacks frozen/a"):
            locate(NAME, local_files_only=True)

    @pytest.mark.parametrize(
        ("listed", "cause"),
        [(["frozen/gone.safetensors"], "lacks frozen/gone"), (["run.py"], "damaged"), (3, "damaged")],
    )
    def test_frozen_weights_that_cannot_be_fetched(self, listed, cause, hub):
        files = named("model_config.json", "2/mp_rank_00_model_states.safetensors", "run.py")
        hub.publish(files | {"2/manifest.json": json.dumps({"frozen_files": listed})})
        with pytest.raises((DownloadError, ModelNotFoundError), match=cause):
            locate(NAME)

    def test_an_adapter(self, hub, files_in):
        hub.publish(["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
        assert files_in(locate(NAME)) == {"adapter_config.json", "adapter_model.safetensors"}

    @pytest.mark.parametrize(("latest", "step"), [(9, 3), (8, 9)])
    def test_a_runs_best_step_unless_a_later_save_has_outdated_it(self, hub, files_in, latest, step):
        best = json.dumps({"format": "sat-best", "version": 1, "step": 3, "latest": latest})
        small = {"model_config.json": "{}", "latest": "9", "best.json": best}
        hub.publish(named("3/mp_rank_00_model_states.pt", "9/mp_rank_00_model_states.pt") | small)
        for offline in (False, True):
            assert files_in(locate(NAME, local_files_only=offline)) == {*small, f"{step}/mp_rank_00_model_states.pt"}

    def test_sat_layout(self, hub, files_in):
        small = {"model_config.json", "tokenizer.json", "latest", "2/manifest.json", "2/model_config.json"}
        small |= {"2/checksums.json"}
        old = {"1/mp_rank_00_model_states.pt"}
        new = {"2/mp_rank_00_model_states.safetensors", "2/mp_rank_01_model_states.safetensors"}
        hub.publish(named(*small, *old, *new, "2/mp_rank_00_model_states.pt", "2/optim.pt") | {"latest": "\ufeff2\r\n"})
        assert files_in(locate(NAME, weights=False)) == small
        assert files_in(locate(NAME)) == small | new
        with pytest.raises(DownloadError, match="lacks 1/mp_rank_00"):
            locate(NAME, tag=1, local_files_only=True)
        assert files_in(locate(NAME, tag=1)) == small | new | old
        with pytest.raises(ModelNotFoundError, match=r"iteration '3'.*1, 2"):
            locate(NAME, tag=3)

    @pytest.mark.parametrize(
        ("files", "error", "cause"),
        [
            (named("README.md"), ModelNotFoundError, "none of model_config.json"),
            (named("config.json", "tf_model.h5"), ModelNotFoundError, "no model.safetensors"),
            ({"model_config.json": "{}", "latest": "../.."}, ModelNotFoundError, "no weights for iteration"),
            ({"config.json": "{}", "model.safetensors.index.json": "[]"}, DownloadError, "damaged"),
            ({"config.json": "{}", "pytorch_model.bin.index.json": index("../a.bin")}, DownloadError, "beside it"),
            ({"config.json": "{}", "pytorch_model.bin.index.json": index("a.py")}, DownloadError, "beside it"),
            ({"config.json": "{}", "pytorch_model.bin.index.json": index("a.bin")}, ModelNotFoundError, "lacks a.bin"),
        ],
    )
    def test_unusable_repositories(self, files, error, cause, hub):
        hub.publish(files)
        with pytest.raises(error, match=cause):
            locate(NAME)

    def test_revisions(self, hub):
        old, new = hub.publish(PLAIN, branch="refs/pr/1"), hub.publish([*PLAIN, "vocab.txt"])
        for offline in (False, True):
            assert locate(NAME, revision="refs/pr/1", local_files_only=offline).name == old
            assert locate(NAME, local_files_only=offline).name == new
        with pytest.raises(ModelNotFoundError, match="no revision 'v9'"):
            locate(NAME, revision="v9")
        with pytest.raises(ConfigError, match="no iteration folders"):
            locate(NAME, tag=1)

    def test_private_and_gated(self, hub, files_in):
        hub.publish(PLAIN)
        hub.token = "hf_secret"
        with pytest.raises(ModelNotFoundError, match="token="):
            locate(NAME)
        hub.refusals["config.json"] = {"status": 403, "headers": {"X-Error-Code": "GatedRepo"}}
        with pytest.raises(DownloadError, match="accept its terms"):
            locate(NAME, token="hf_secret")
        hub.refusals.clear()
        assert files_in(locate(NAME, token="hf_secret")) == set(PLAIN)


@pytest.mark.usefixtures("home")
class TestCache:
    def test_one_request_and_no_output_once_cached(self, hub, spawn):
        commit = hub.publish(PLAIN)
        folder = locate(NAME)
        hub.requests.clear()
        assert spawn(f"print(locate({NAME!r}))").communicate() == (f"{folder}\n", "")
        assert len(hub.model_requests) == 1
        hub.requests.clear()
        assert locate(NAME, revision=commit) == locate(NAME, url="local") == folder
        assert spawn(f"print(locate({NAME!r}))", HF_HUB_OFFLINE="1").communicate() == (f"{folder}\n", "")
        assert not hub.requests

    def test_the_client_is_imported_only_if_the_cached_copy_may_be_stale(self, hub, spawn):
        def fresh_process(**env):
            code = f"print(locate({NAME!r}).name, 'huggingface_hub.hf_api' in sys.modules)"
            return spawn(code, **env).communicate()[0].split()

        old = hub.publish(PLAIN)
        locate(NAME)
        assert fresh_process() == [old, "False"]
        new = hub.publish([*PLAIN, "README.md"])
        assert fresh_process() == [new, "True"]
        hub.token = "secret"
        assert fresh_process(HF_TOKEN="secret") == [new, "True"]

    def test_a_failing_hub_gives_the_cached_copy_with_a_warning(self, hub):
        hub.publish(PLAIN)
        folder = locate(NAME)
        hub.refusals[None] = {"status": 503}
        with pytest.warns(SatWarning, match="cached copy.*503"):
            assert locate(NAME) == folder
        hub.close()
        with pytest.warns(SatWarning, match="cached copy.*no usable answer"):
            assert locate(NAME) == folder
        with pytest.raises(DownloadError, match=f"{hub.url}: no usable answer"):
            locate("org/other")

    def test_a_cache_filled_as_transformers_does(self, hub, tmp_path):
        hub.publish(named("config.json", *CLUTTER) | FORMATS[1])
        options = {"cache_dir": tmp_path / "theirs"}
        for filename in ("config.json", "model.safetensors.index.json", "a.safetensors"):
            hf_hub_download(NAME, filename, **options)
        with pytest.raises(DownloadError, match=r"incomplete.*lacks b\.safetensors"):
            locate(NAME, local_files_only=True, **options)
        path = hf_hub_download(NAME, "b.safetensors", **options)
        hub.requests.clear()
        assert str(locate(NAME, local_files_only=True, **options) / "b.safetensors") == path
        assert str(locate(NAME, **options) / "b.safetensors") == path
        assert len(hub.model_requests) == 1

    @pytest.mark.parametrize("pinned", [False, True])
    def test_a_copy_without_the_files_that_sat_only_carries(self, pinned, hub, files_in):
        """As an earlier release left it: with the list of all files, but with only those that it read."""
        commit = hub.publish([*PLAIN, *COMPANIONS])
        options = {"revision": commit} if pinned else {}
        folder = locate(NAME, **options)
        carried = set(COMPANIONS) - {"generation_config.json"}
        for name in carried:
            (folder / name).resolve().unlink()
            (folder / name).unlink()
        assert locate(NAME, local_files_only=True, **options) == folder
        hub.refusals["LICENSE"] = {"status": 403}
        with pytest.warns(SatWarning, match="without.*LICENSE.*403"):
            assert locate(NAME, **options) == folder
        hub.refusals.clear()
        assert files_in(locate(NAME, **options)) == {*PLAIN, *COMPANIONS}

    def test_the_hub_client_can_use_our_cache(self, hub):
        hub.publish(PLAIN)
        folder = locate(NAME)
        assert hf_hub_download(NAME, "config.json", local_files_only=True) == str(folder / "config.json")
        report = scan_cache_dir(folder.parents[2])
        assert [repo.repo_id for repo in report.repos] == [NAME] and not report.warnings

    def test_a_partial_snapshot(self, hub, files_in):
        hub.publish(PLAIN)
        folder = locate(NAME, weights=False)
        assert locate(NAME, weights=False, local_files_only=True) == folder
        with pytest.raises(DownloadError, match=r"lacks model\.safetensors.*local_files_only"):
            locate(NAME, local_files_only=True)
        (locate(NAME) / "tokenizer.json").resolve().unlink()
        with pytest.raises(DownloadError, match=r"lacks tokenizer\.json"):
            locate(NAME, local_files_only=True)
        assert files_in(locate(NAME)) == set(PLAIN)
        shutil.rmtree(folder)
        with pytest.raises(ModelNotFoundError, match="no copy"):
            locate(NAME, local_files_only=True)

    def test_a_failed_update_keeps_the_old_copy_in_use_offline(self, hub):
        old = hub.publish(PLAIN)
        locate(NAME)
        hub.publish(named(*PLAIN))
        hub.refusals["model.safetensors"] = {"status": 403}
        with pytest.raises(DownloadError, match=r"model\.safetensors.*HTTP 403"):
            locate(NAME)
        assert locate(NAME, local_files_only=True).name == old


def test_the_real_hub(tmp_path, files_in, monkeypatch):
    try:
        HfApi().model_info("distilgpt2", timeout=5)
    except Exception as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {type(error).__name__}")
    monkeypatch.delenv("SAT_URL", raising=False)
    options = {"home_path": tmp_path, "cache_dir": tmp_path, "weights": False}
    folder = locate("distilgpt2", **options)
    assert json.loads((folder / "config.json").read_text())["n_layer"] == 6
    assert "tokenizer.json" in files_in(folder) and "model.safetensors" not in files_in(folder)
    assert locate("distilgpt2", local_files_only=True, **options) == folder


@pytest.mark.usefixtures("home")
def test_a_cached_copy_starts_without_the_client_where_no_request_is_needed(hub):
    commit = hub.publish([*PLAIN, *COMPANIONS])
    locate(NAME)
    program = (
        f"import sys; from sat.resources import locate; locate({NAME!r}, local_files_only=True); "
        f"print(locate({NAME!r}, revision={commit!r}).name, 'huggingface_hub.hf_api' in sys.modules)"
    )
    assert python("-c", program).stdout.split() == [commit, "False"]


@pytest.mark.usefixtures("home")
def test_every_request_to_the_hub_goes_through_the_proxy(hub, other_hub, spawn):
    proxy = other_hub
    hub.publish(PLAIN)
    proxy.publish(PLAIN)
    folder = locate(NAME)
    hub.requests.clear()
    child = spawn(f"print(locate({NAME!r}))", ALL_PROXY=proxy.url, NO_PROXY="", no_proxy="")
    assert child.communicate() == (f"{folder}\n", "")
    assert len(proxy.model_requests) == 1 and not hub.requests
