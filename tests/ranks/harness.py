"""Runs a file's `check_*` functions on every rank of one launch, and reports each as a test of its own."""

import ast
import datetime
import json
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from sat.errors import SatWarning
from sat.mpu import shard_specs
from support import torchrun


def check_names(script):
    functions = [node.name for node in ast.parse(script.read_text()).body if isinstance(node, ast.FunctionDef)]
    return [name for name in functions if name.startswith("check_")]


def launch(script, ranks, folder):
    """Maps each check to its failures. A check that never finished gets the launch's own output."""
    result = torchrun(ranks, script, folder)
    reports = [json.loads(path.read_text()) for path in folder.glob("report-*.json")]
    reports += [{}] * (ranks - len(reports))
    unfinished = f"Did not finish.\n{result.stderr[-4000:]}"
    return {name: "".join(report.get(name, unfinished) for report in reports) for name in check_names(script)}


def run_checks(namespace):
    warnings.simplefilter("error", SatWarning)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
    root, report = Path(sys.argv[1]), {}
    for name in check_names(Path(namespace["__file__"])):
        (root / name).mkdir(exist_ok=True)
        torch.manual_seed(0)
        try:
            namespace[name](root / name)
            report[name] = ""
        except BaseException:
            report[name] = f"Rank {dist.get_rank()}: {traceback.format_exc()}"
        (root / f"report-{dist.get_rank()}.json").write_text(json.dumps(report))
        dist.barrier()
    dist.destroy_process_group()


def gathered(model, tensors):
    """The whole form of each of a split model's tensors. Whole ones must be the same on every rank."""
    group, specs = model.transformer.parallel_group, shard_specs(model)
    result = {}
    for name, tensor in tensors.items():
        parts = group.all_gather(tensor.detach())
        assert name in specs or all(torch.equal(part, parts[0]) for part in parts), f"{name} differs by rank"
        result[name] = specs[name].join(parts) if name in specs else parts[0]
    return result


def on_first_rank(action):
    if dist.get_rank() == 0:
        action()
    dist.barrier()
