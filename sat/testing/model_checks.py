"""The checks of a mixin that concern the entire model: deleting, saving, recompute, the loss, compiling and sharding.

Each compares the feature with a plain pass, and raises an `AssertionError` if they differ.
"""

import copy
import dataclasses
import datetime
import os
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
import torch.nn.functional as F

from sat.compat.repartition import mp_split_model
from sat.errors import SatWarning, listing
from sat.files import read_text, write_text
from sat.model.base_model import BaseModel
from sat.model.loss import loss_terms, with_terms
from sat.model.mixins import RecomputeMixin
from sat.model.recording.attributes import initial_tensors
from sat.mpu.sharded import shard_specs
from sat.testing.harness import Harness, describe_failure, encoder_inputs, gradients, token_batch


def add_and_delete(harness: Harness) -> None:
    """Check that adding and then deleting the mixin leaves the model's modules, parameters and outputs as they were."""
    model = copy.deepcopy(harness.base).eval()

    def structure() -> set[Any]:
        modules = {(name, id(module)) for name, module in model.named_modules()}
        return modules | {(name, id(p), p.requires_grad) for name, p in model.named_parameters()}

    def outputs() -> dict[str, torch.Tensor]:
        torch.manual_seed(0)
        in_training = {f"in training, {name}": x for name, x in harness.outputs(model.train()).items()}
        return harness.outputs(model.eval()) | in_training

    before, expected = structure(), outputs()
    harness.outputs(harness.add_to(model))
    model.del_mixin(harness.name)
    if changed := sorted(entry[0] for entry in before ^ structure()):
        raise AssertionError(f"{changed[0]} is not as it was")
    harness.compare(outputs(), expected)


def save_and_load(harness: Harness) -> None:
    """Check that a model with the mixin saves without a warning, and gives the same outputs after loading."""
    model = harness.build().train()  # a pass in training moves any running state
    _check_registered(model, harness.outputs(model).values(), harness.keywords)
    _check_no_random_attributes(harness)
    model.eval()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", SatWarning)
        model.save_pretrained(folder)
        weight = model.first_weight()
        loaded = type(model).from_pretrained(folder, dtype=weight.dtype, device=weight.device)[0]
    harness.compare(harness.outputs(loaded.eval()), harness.outputs(model))


def recompute(harness: Harness) -> None:
    """Check that outputs and gradients in training are the same with activation checkpointing as without."""
    plain, model = harness.build().train(), harness.build().train()
    model.add_mixin("recompute-check", RecomputeMixin())
    harness.compare(harness.outputs_and_gradients(model), harness.outputs_and_gradients(plain))


def chunked_loss(harness: Harness) -> None:
    """Check that the chunked loss and its gradients equal those of cross entropy on the full logits."""
    for model in harness.text_models(harness.build()):
        ids, keywords = token_batch(model)[0], encoder_inputs(model) | dict(harness.keywords)
        is_masked = getattr(model.config, "task_head", None) == "masked_lm"
        output = model(ids, attention_mask=None if is_masked else -1, **keywords)
        logits = output[0]
        if not ((model.predicts_tokens or is_masked) and isinstance(logits, torch.Tensor) and logits.dim() == 3):
            continue  # this model has no token logits, so it has no chunked loss to check
        labels = torch.randint(logits.size(-1), logits.shape[:2], device=ids.device)
        scored, targets = (logits, labels) if is_masked else (logits[:, :-1], labels[:, 1:])
        expected = F.cross_entropy(scored.flatten(0, 1).float(), targets.flatten())
        expected = with_terms(expected, loss_terms(model), getattr(output, "heads", {}))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SatWarning)  # the full logits cost memory, but are right
            loss = model(ids, labels=labels, **keywords).loss if is_masked else model.loss(ids, labels, **keywords)
        harness.compare(
            {"the loss": loss} | gradients(model, loss), {"the loss": expected} | gradients(model, expected)
        )


def compiling(harness: Harness) -> None:
    """Check that the model compiles as one graph, with the same outputs and gradients as in eager mode."""
    model = harness.build()
    torch.compiler.reset()  # earlier models would count towards the limit on recompiling
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    harness.compare(harness.outputs_and_gradients(model, compiled), harness.outputs_and_gradients(model))


def _check_no_random_attributes(harness: Harness) -> None:
    """Fail if the mixin keeps a random tensor in a plain attribute, since each rank would then draw its own."""
    first, second = (
        initial_tensors(harness.add_to(copy.deepcopy(harness.base), seed).get_mixin(harness.name)) for seed in (0, 1)
    )
    if drawn := [key for key in first if first[key] != second.get(key)]:
        raise AssertionError(f"{listing(drawn)} is drawn at random, but is no parameter or buffer")


def _check_registered(model: BaseModel, outputs: Iterable[torch.Tensor], keywords: Mapping[str, Any]) -> None:
    """Walk the autograd graph, and fail if the outputs depend on a parameter that a checkpoint would not hold."""
    known = {id(x) for x in (*model.parameters(), *keywords.values())}
    waiting, seen = [x.grad_fn for x in outputs], set()
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if isinstance(getattr(node, "variable", None), torch.nn.Parameter) and id(node.variable) not in known:
                raise AssertionError(
                    f"a parameter of shape {list(node.variable.shape)} is not registered; use nn.ModuleList, not a list"
                )


_TIMEOUT = 300


def tensor_parallel(harness: Harness) -> None:
    """Check that a model sharded across two new CPU processes has the outputs and gradients of an unsharded one."""
    keywords = {k: v.cpu() if torch.is_tensor(v) else v for k, v in harness.keywords.items()}
    on_cpu = dataclasses.replace(harness, base=copy.deepcopy(harness.base).cpu(), keywords=keywords)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # By value, so that a class from a notebook or a test function reaches the new processes.
        (folder / "harness").write_bytes(cloudpickle.dumps(on_cpu))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, "-c", f"from {__name__} import _run_rank; _run_rank()", name]
        with open(folder / "log", "w") as log:
            ranks = [
                subprocess.Popen([*command, str(rank)], env=environment, stdout=log, stderr=log) for rank in (0, 1)
            ]
        try:
            deadline = time.monotonic() + _TIMEOUT
            while True:
                codes = [rank.poll() for rank in ranks]
                if None not in codes or any(codes) or time.monotonic() >= deadline:
                    break
                time.sleep(0.05)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        if codes != [0, 0]:
            causes = sorted(folder.glob("failure-*"), key=lambda path: path.stat().st_mtime_ns)
            raise AssertionError(
                read_text(causes[0]) if causes else f"the ranks did not finish: {(folder / 'log').read_text()[-500:]}"
            )


def _run_rank() -> None:
    """Run one rank of the tensor-parallel check, and leave the cause of a failure in a file for the parent process."""
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    try:
        store = (folder / "store").as_uri()
        dist.init_process_group("gloo", store, datetime.timedelta(seconds=_TIMEOUT), world_size=2, rank=rank)
        _compare_sharded(pickle.loads((folder / "harness").read_bytes()))
        dist.destroy_process_group()
    except Exception as error:
        write_text(folder / f"failure-{rank}", f"on rank {rank}, {describe_failure(error)}")
        raise


def _compare_sharded(harness: Harness) -> None:
    """Shard a copy of the model across the two ranks, and compare it with the unsharded one on this rank."""
    unsharded, sharded = harness.build(), copy.deepcopy(harness.base)
    expected = harness.outputs_and_gradients(unsharded)
    mp_split_model(sharded, 2)
    harness.add_to(sharded).eval()
    group, specs, state = sharded.transformer.parallel_group, shard_specs(sharded, 2), unsharded.state_dict()
    sharded.load_state_dict(
        {key: specs[key].split(x, group.rank, 2) if key in specs else x for key, x in state.items()}
    )
    actual = harness.outputs_and_gradients(sharded)
    for key, spec in specs.items():
        if (name := f"the gradient of {key}") in actual:
            actual[name] = spec.join(group.all_gather(actual[name]))
    harness.compare(actual, expected)
