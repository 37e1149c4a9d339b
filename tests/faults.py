"""Kills each writer at its file operations, fills the disk under it and locks its folder. Then checks what is left.

    python tests/faults.py [--kills 40] [--only save ...] [--small-disk FOLDER]

A full disk is a limit on each file's size, unless FOLDER is on a file system of a few megabytes that this may fill.
"""

import argparse
import contextlib
import functools
import hashlib
import http.server
import io
import itertools
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from pathlib import Path

import torch

import sat
from runs import BASE, MODEL
from sat.checkpoint import checksums
from sat.data_utils import open_tokens
from sat.data_utils.megatron_export import MegatronExport
from sat.errors import SatError
from sat.model import convert_checkpoint
from sat.model.mixins import LoraMixin
from sat.resources import locate
from support import byte_tokenizer, randomize, tiny

#: The calls into C that can change what is on the disk.
OPERATIONS = {"open", "write", "flush", "close", "__exit__", "sendfile", "fsync", "mkdir", "rmdir", "unlink"}
OPERATIONS |= {"rename", "replace", "write_record"}
FAILED_CLEARLY, NOBODY = 3, 65534


def digest(model):
    return hashlib.sha256(b"".join(t.numpy().tobytes() for t in model.state_dict().values())).hexdigest()


def checkpoint(folder):
    model, latest = sat.AutoModel.from_pretrained(folder)[0], folder / "latest"
    return digest(model), latest.exists() and checksums.faults(folder / latest.read_text(), shared=True)


def adapter(folder):
    (model := tiny()).load_mixin("lora", folder)
    return digest(model)


def writers(sources, url):
    """By name: `write(target, version)`, `read(target)`, and whether version 0 is there before version 1 is written."""
    models, tuned, tokenizer = [tiny(seed=n, num_layers=1 + n) for n in (0, 1)], [tiny(), tiny()], byte_tokenizer()
    for version, model in enumerate(models):
        model.tokenizer = tokenizer
        model.save_pretrained(sources / str(version))
        (sources / f"{version}.txt").write_text(f"{'line ' * (20 + version)}\n" * 300)
        tuned[version].add_mixin("lora", LoraMixin(r=8 + version))
        randomize(tuned[version].mixins["lora"], version)
    shutil.make_archive(str(sources / "model"), "zip", sources / "1")
    run = BASE | {"model": MODEL | {"num_layers": 1}, "train_iters": 2, "keep_last": 1, "exit_interval": 1}

    def save(format):
        return lambda target, version: models[version].save_pretrained(target, format, overwrite=True)

    def convert(**options):
        return lambda target, version: convert_checkpoint(sources / str(version), target, overwrite=True, **options)

    def tokenize(target, version):
        MegatronExport([sources / f"{version}.txt"], target, split="line", overwrite=True).write(tokenizer, 256)

    def tokens(target):
        return [document.tolist() for document in open_tokens(target, cache_dir=sources / "cache")]

    def download(target, _):
        locate(target.name, home_path=target.parent, url=f"{url}/model.zip")

    return {
        "save": (save("safetensors"), checkpoint, False),
        "save over a checkpoint": (save("safetensors"), checkpoint, True),
        "save as .pt, over one": (save("pt"), checkpoint, True),
        "save an adapter, over one": (lambda t, v: tuned[v].save_mixin("lora", t, overwrite=True), adapter, True),
        "export, over one": (convert(format="hf"), checkpoint, True),
        "reshard": (convert(model_parallel_size=4), checkpoint, False),
        "reshard, over one": (convert(model_parallel_size=2), checkpoint, True),
        "download": (download, checkpoint, False),
        "tokenize": (tokenize, tokens, False),
        "tokenize, over a pair": (tokenize, tokens, True),
        "train a step, and prune": (lambda target, _: sat.train(run | {"save": target}), checkpoint, True),
    }


def at_each_operation(callback):
    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in OPERATIONS:
            owner = getattr(function, "__self__", None)
            is_file = isinstance(owner, io.IOBase) and not isinstance(owner, io.StringIO | io.BytesIO)
            if is_file or getattr(owner, "__name__", None) in ("posix", "io", "_io"):
                callback()

    sys.setprofile(watch)


def in_child(action, folder):
    """The exit status of a process that does this."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 0
    try:
        action()
    except (SatError, OSError) as error:
        status = FAILED_CLEARLY if str(folder) in str(error) else 1
        os.write(1, f"The message names no place: {error}\n".encode() * (status == 1))
    except BaseException:
        status = 1
        os.write(1, traceback.format_exc(-3).encode())
    os._exit(status)


class Trial:
    def __init__(self, write, read, has_old, scratch):
        self.write, self.read, self.root, self.start = write, read, scratch / "work [é]", scratch / "start"
        self.target, self.losses = self.root / "target", []
        self.root.mkdir()
        (self.root / "notes.txt").write_text("mine")
        if has_old:
            write(self.target, 0)
        shutil.copytree(self.root, self.start)
        self.old, counter = self.state(), itertools.count()
        write(self.target, 1)  # the first time also imports what it needs
        self.new = self.state()
        assert self.new is not None and self.new != self.old
        self.reset()
        at_each_operation(counter.__next__)
        write(self.target, 1)
        sys.setprofile(None)
        self.operations, self.files = next(counter), self.names()
        self.size = sum(path.stat().st_size for path in self.root.rglob("*") if path.is_file())

    def state(self):
        with contextlib.suppress(SatError):
            return self.read(self.target)

    def names(self):
        return {path.relative_to(self.root) for path in self.root.rglob("*") if path.suffix != ".lock"}

    def reset(self):
        shutil.rmtree(self.root)
        shutil.copytree(self.start, self.root)

    def run(self, name, harm, statuses, heal=lambda: None):
        """Returns whether the harm stopped the writer."""
        self.reset()
        status = in_child(lambda: (harm(), self.write(self.target, 1)), self.root)
        heal()
        left = self.state()
        checks = {f"it ended with status {status}": status in statuses}
        checks["it left neither the old nor the new"] = left == self.new or (left == self.old and status != 0)
        self.write(self.target, 1)
        checks["the rerun gave something else"] = self.state() == self.new
        checks[f"the rerun left {sorted(map(str, self.names() ^ self.files))}"] = self.names() == self.files
        checks["another file changed"] = (self.root / "notes.txt").read_text() == "mine"
        self.losses += [f"{name}: {what}" for what, holds in checks.items() if not holds]
        return status != 0

    def kill(self, at):
        counter = itertools.count()

        def harm():
            at_each_operation(lambda: next(counter) == at and os.kill(os.getpid(), signal.SIGKILL))

        return self.run(f"killed at {at}", harm, (0, -signal.SIGKILL))

    def fill(self, room, is_small_disk):
        filler = self.start.with_name("filler")

        def harm():
            if is_small_disk:
                filler.write_bytes(bytes(max(0, shutil.disk_usage(self.root).free - room)))
            else:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

        return self.run(f"{room} bytes free", harm, (0, FAILED_CLEARLY), lambda: filler.unlink(missing_ok=True))

    def lock(self):
        def allow(mode):
            for path in [self.root, *self.root.rglob("*")]:
                path.chmod(mode)

        def harm():
            allow(0o555)
            if os.getuid() == 0:  # root may write anywhere
                os.setuid(NOBODY)

        return self.run("read-only", harm, (FAILED_CLEARLY,), lambda: allow(0o755))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=40, help="the most for each writer")
    parser.add_argument("--only", nargs="+", default=[""], help="the writers whose names start so")
    parser.add_argument("--small-disk", metavar="FOLDER")
    args, losses = parser.parse_args(), []
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as sources, contextlib.redirect_stderr(io.StringIO()):
        os.chmod(sources, 0o755)
        os.environ |= {"TOKENIZERS_PARALLELISM": "false", "SAT_HOME": f"{sources}/home"}
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=sources)
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print("| Writer | File operations | Kills | Full disks | Read-only | Faults |\n" + "|---" * 6 + "|")
        for name, writer in writers(Path(sources), f"http://127.0.0.1:{server.server_port}").items():
            if name.startswith(tuple(args.only)):
                with tempfile.TemporaryDirectory(dir=args.small_disk) as scratch:
                    os.chmod(scratch, 0o755)
                    trial = Trial(*writer, Path(scratch))
                    points = {at * trial.operations // args.kills for at in range(args.kills)}
                    kills = sum(map(trial.kill, sorted(points)))
                    full = sum(trial.fill(trial.size * part // 8, args.small_disk) for part in (0, 1, 2, 4, 7, 12))
                    counts = (trial.operations, kills, full, int(trial.lock()), len(trial.losses))
                print(f"| {name} | {' | '.join(map(str, counts))} |", flush=True)
                losses += [f"{name}, {loss}" for loss in trial.losses]
    return "\n".join(losses) or None


if __name__ == "__main__":
    sys.exit(main())
