"""A model's hooks, edits and fast paths, as text."""

from collections import Counter

from sat.errors import listing
from sat.hooks.links import Link
from sat.hooks.marks import Stage
from sat.hooks.plan import Chain
from sat.kernels import machine
from sat.model import fast_paths, ownership
from sat.model.core import HookedModel
from sat.model.stepper import is_headless
from sat.ops.quantized import QuantizedWeight, quantized_size


def explain(model: HookedModel) -> str:
    runners = {prefix: member for prefix, member in model.submodels().items() if not member.part_names}
    labels = {prefix: f" ({prefix[:-1]})" if prefix else "" for prefix in runners}
    sections = {
        "Mixins": [f"{name}: {type(mixin).__name__}" for name, mixin in model.named_mixins().items()],
        **{f"Hooks{labels[prefix]}, outermost first": _hooks(runner) for prefix, runner in runners.items()},
        "Module edits": _edits(model),
        "Parameters": ownership.summary(model).splitlines(),
        **{f"Fast paths{labels[prefix]}": _fast_paths(runner, model) for prefix, runner in runners.items()},
    }
    lines = [_headline(model)]
    for title, body in sections.items():
        lines += ["", f"{title}:", *(f"  {line}" for line in body or ["none"])]
    return "\n".join(lines)


def _headline(model: HookedModel) -> str:
    config, ranks = model.config, model.transformer.parallel_group.size
    count = sum(ownership.whole_sizes(model).values()) + quantized_size(model)
    split = f", split over {ranks} ranks" if ranks > 1 else ""
    depth = " + ".join(str(runner.config.num_layers) for runner in model.leaf_models())
    return f"{type(model).__name__}: {depth} layers, width {config.hidden_size}, {count:,} parameters{split}"


def _hooks(model: HookedModel) -> list[str]:
    plan, lines = model.mixin_stack.binding.plan, []
    for point, chain in plan.chains.items():
        lines += [f"{point}: {chain.origin}", *(f"  {line}" for line in _chain(point, chain))]
    if plan.heads:
        lines += [
            f"head_forward: {listing(link.owner for link in plan.heads)}",
            *(f"  {_link(link, 'adds a head')}" for link in plan.heads),
        ]
    return lines


def _chain(point: str, chain: Chain) -> list[str]:
    outer = [_link(link, "wraps") for stage, link in chain.wrappers if stage > Stage.POST_CACHE]
    inner = [_link(link, "wraps") for stage, link in chain.wrappers if stage is Stage.POST_CACHE]
    provider = [_link(chain.provider, "provides")] if chain.provider else []
    cache = ["(the KV cache)"] if point == "attention_fn" else []
    return [*outer, *cache, *inner, *provider, *(_link(link, "is replaced") for link in chain.displaced)]


def _link(link: Link, role: str) -> str:
    return f"{link.owner} {role}: {link.place}"


def _edits(model: HookedModel) -> list[str]:
    lines = []
    for name, entry in model.mixin_stack.all_entries().items():
        kinds = Counter(
            (".".join("*" if part.isdigit() else part for part in edit.path.split(".")), type(edit.new).__name__)
            for edit in entry.journal.replacements
        )
        lines += [f"{name} wraps {path} in {kind} ({count}x)" for (path, kind), count in kinds.items()]
        settings = Counter((type(edit.module).__name__, edit.attribute) for edit in entry.journal.settings)
        lines += [f"{name} sets {kind}.{attribute} ({count}x)" for (kind, attribute), count in settings.items()]
        lines += [f"{name} freezes {len(entry.journal.frozen)} parameter tensors"] if entry.journal.frozen else []
    return lines


def _fast_paths(model: HookedModel, whole: HookedModel) -> list[str]:
    paths = fast_paths.of(model)
    reason, plan = paths.needs_all_positions, model.mixin_stack.binding.plan
    loss = "fused with the head" if fast_paths.bare_projection(model) else "in chunks, through final_forward"
    if paths.cache_refusal:
        cache = f"LOST. {paths.cache_refusal}"
    elif paths.undeclared:
        cache = f"on, and verified by an uncached pass, for what is not declared cacheable: {listing(paths.undeclared)}"
    else:
        cache = "on"
    kernel = plan.chain("attention_fn").provider
    recomputed = [
        i for layers, again in model.transformer.blocks(range(len(model.transformer.layers))) if again for i in layers
    ]
    is_tuned = machine.RULES.enabled and model.first_weight().is_cpu
    stock = "SDPA, and in blocks when it has dropout" if is_tuned else "SDPA"
    widths = Counter(module.bits for module in model.modules() if isinstance(module, QuantizedWeight))
    watcher = paths.needs_all_rows
    decoding = [
        f"loss: {f'LOST, holds the full logits: {reason}' if reason else loss}",
        f"prefill: {f'LOST, projects every position: {reason}' if reason else 'projects the last position only'}",
        f"KV cache: {cache}",
        f"finished rows and repeated prompts: {f'computed, since {watcher}' if watcher else 'skipped'}",
    ]
    return [
        *(decoding if whole.predicts_tokens and model.predicts_tokens and not is_headless(model) else []),
        f"attention: {stock if kernel is None else f'by {kernel.owner!r}'}",
        f"recomputed layers: {listing(recomputed, 24) or 'none'}",
        f"linear layers: {machine.describe() if is_tuned else 'torch'}",
        *(f"quantised: {count} matrices in {bits} bits" for bits, count in widths.items()),
    ]
