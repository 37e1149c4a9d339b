"""Kills each writer at its file operations, fills the disk under it and locks its folder. Then checks what is left.

    python tests/faults.py [--kills 40] [--only save async_save ...] [--small-disk FOLDER]

A full disk is a limit on each file's size, unless FOLDER is on a file system of a few megabytes that this may fill.
"""

import argparse
import contextlib
import functools
import hashlib
import http.server
import io
import itertools
import json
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
from runs import BASE, DROPOUT, MODEL, figures, optimizer_state
from sat.checkpoint import checksums
from sat.data_utils import open_tokens
from sat.data_utils.megatron_export import MegatronExport
from sat.errors import SatError
from sat.helpers import get_free_port
from sat.model import convert_checkpoint
from sat.model.mixins import LoraMixin
from sat.resources import locate
from sat.training import Callback
from sat.training.logging import Metrics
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


def at_each_operation(callback, install=sys.setprofile):
    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in OPERATIONS:
            owner = getattr(function, "__self__", None)
            is_file = isinstance(owner, io.IOBase) and not isinstance(owner, io.StringIO | io.BytesIO)
            if is_file or getattr(owner, "__name__", None) in ("posix", "io", "_io"):
                callback()

    install(watch)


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


#: The ranks and the layout of each run with `async_save`. In the first two one rank writes tensors, and then both do.
BACKGROUND_WRITERS = {
    "async_save, one process": (1, {}),
    "async_save, 2 data-parallel ranks": (2, {}),
    "async_save, 2 tensor-parallel ranks": (2, {"model_parallel_size": 2}),
    "async_save, 2 pipeline stages": (2, {"pipeline_parallel_size": 2}),
}


class Announcer(Callback):
    """Leaves the last step that `on_save` announced as the name of a file, which needs no room on a disk."""

    def __init__(self, notes):
        self.notes = notes

    def on_save(self, state):
        (self.notes / f"announced-{state.step}").touch()


class BackgroundTrial:
    """Harms one rank of a run that goes from step 1 to 5 and saves steps 2, 4 and 5 in the background.

    The file operations are those of the writer's threads. The reference is a run that never stopped, without them.
    """

    def __init__(self, size, layout, scratch, notes):
        self.size, self.notes, self.losses = size, notes, []
        self.target, self.start = scratch / "run [é]", notes / "start"
        self.config = BASE | layout | {"model": DROPOUT | {"num_layers": 2}, "freeze": "transformer.layers.0"}
        self.config |= {"train_iters": 5, "save": self.target, "distributed_timeout": 60}
        self.must_train(save_interval=1)
        self.digests = {step: self.digest(step) for step in range(1, 6)}
        self.result = self.outcome()
        self.largest = max(path.stat().st_size for path in self.target.rglob("*.safetensors"))
        shutil.rmtree(self.target)

        self.config |= {"async_save": True, "save_interval": 2, "keep_last": 1}
        self.must_train(exit_interval=1)
        shutil.copytree(self.target, self.start)
        counter = itertools.count()
        self.must_train(lambda _: at_each_operation(counter.__next__, threading.setprofile), counter.__next__)
        self.files, self.operations = self.names(), [int(report) for report in self.reports]

    def train(self, harm=lambda rank: None, report=str, **settings):
        """Returns each rank's exit status, and leaves in `reports` its error or what `report()` gave at its end."""
        port, children = get_free_port(), []
        for path in [*self.notes.glob("announced-*"), *self.notes.glob("report-*")]:
            path.unlink()
        for rank in range(self.size):
            if child := os.fork():
                children.append(child)
                continue
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # torch's warnings
            Metrics.plot = lambda *_: None  # it would take most of the time
            if self.size > 1:
                os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(self.size), "LOCAL_RANK": str(rank)}
                os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            try:
                harm(rank)
                sat.train(self.config | settings, callbacks=[Announcer(self.notes)])
                status, text = 0, report()
            except BaseException as error:
                is_clear = isinstance(error, SatError | OSError)
                status, text = (FAILED_CLEARLY, str(error)) if is_clear else (1, traceback.format_exc(-3))
            (self.notes / f"report-{rank}").write_text(json.dumps(text))
            os._exit(status)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        self.reports = [json.loads(path.read_text()) for path in sorted(self.notes.glob("report-*"))]
        return statuses

    def must_train(self, *arguments, **settings):
        assert not any(self.train(*arguments, **settings)), self.reports

    def digest(self, step):
        return digest(sat.AutoModel.from_pretrained(self.target, specific_iteration=step)[0])

    def outcome(self):
        optimizer = [{name: x.numpy().tobytes() for name, x in file.items()} for file in optimizer_state(self.target)]
        return checkpoint(self.target), optimizer, figures(self.target)

    def names(self):
        return {path.relative_to(self.target) for path in self.target.rglob("*") if path.name != ".lock"}

    def run(self, name, harm, ended_well, heal=lambda: None):
        """Returns whether the harm stopped the run."""
        shutil.rmtree(self.target)
        shutil.copytree(self.start, self.target)
        statuses = self.train(harm)
        heal()
        checks = {f"it ended with {statuses}: {self.reports}": not any(statuses) or ended_well(statuses)}
        announced = max([1, *(int(path.name.split("-")[1]) for path in self.notes.glob("announced-*"))])
        try:
            left, step = checkpoint(self.target), int((self.target / "latest").read_text())
            checks[f"step {step} is not the reference's"] = left == (self.digests[step], [])
            checks[f"step {announced} was committed, and only {step} is left"] = step >= announced
        except SatError as error:
            checks[f"it does not open: {error}"] = False
        checks["the rerun failed"] = not any(self.train())
        checks["the rerun gave other bits"] = checks["the rerun failed"] and self.outcome() == self.result
        checks[f"the rerun left {sorted(map(str, self.names() ^ self.files))}"] = self.names() == self.files
        self.losses += [f"{name}: {what}" for what, holds in checks.items() if not holds]
        return any(statuses)

    def kill(self, victim, at):
        counter = itertools.count()

        def strike():
            if next(counter) == at:
                os.kill(os.getpid(), signal.SIGKILL)

        def harm(rank):
            if rank == victim:
                at_each_operation(strike, threading.setprofile)

        def ended_well(statuses):
            return statuses == [-signal.SIGKILL if rank == victim else FAILED_CLEARLY for rank in range(self.size)]

        return self.run(f"rank {victim} killed at {at}", harm, ended_well)

    def fill(self, victim, room, is_small_disk):
        filler = self.target.with_name("filler")

        def harm(rank):
            if rank == victim and is_small_disk:
                filler.write_bytes(bytes(max(0, shutil.disk_usage(self.target).free - room)))
            elif rank == victim:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

        def ended_well(statuses):
            named = all(f"while writing {self.target}" in report for report in self.reports)
            return named and set(statuses) == {FAILED_CLEARLY}

        return self.run(f"{room} bytes free on rank {victim}", harm, ended_well, lambda: filler.unlink(missing_ok=True))

    def counts(self, num_kills, is_small_disk):
        """Try everything, and return a row of the table. The kills are spread over all ranks' operations."""
        moments = [(rank, at) for rank, count in enumerate(self.operations) for at in range(count)]
        chosen = {moments[(2 * n + 1) * len(moments) // (2 * num_kills)] for n in range(num_kills)}
        chosen |= {(rank, count // 2) for rank, count in enumerate(self.operations) if count}
        kills = sum(self.kill(*moment) for moment in sorted(chosen))
        rooms = [(rank, self.largest * part // 8) for rank in range(self.size) for part in (1, 3, 7)]
        full = sum(self.fill(rank, room, is_small_disk) for rank, room in rooms)
        return len(moments), kills, full, 0, len(self.losses)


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
        for name, (size, layout) in BACKGROUND_WRITERS.items():
            if name.startswith(tuple(args.only)):
                sat.train(BASE | {"train_iters": 1, "save": Path(sources, name)})  # so that no rank has to import
                with tempfile.TemporaryDirectory(dir=args.small_disk) as scratch:
                    trial = BackgroundTrial(size, layout, Path(scratch), Path(sources, name))
                    counts = trial.counts(args.kills, args.small_disk)
                print(f"| {name} | {' | '.join(map(str, counts))} |", flush=True)
                losses += [f"{name}, {loss}" for loss in trial.losses]
    return "\n".join(losses) or None


if __name__ == "__main__":
    sys.exit(main())
