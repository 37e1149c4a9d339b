"""Writes the text of `model.explain()`: a model's mixins, hook chains, module edits and fast paths."""

from collections import Counter

from sat.errors import listing
from sat.hooks.chain import Chain, Link
from sat.hooks.marks import Stage
from sat.kernels import cpu, native
from sat.model import fast_paths, ownership
from sat.model.core import HookedModel
from sat.model.layers import TokenMixer
from sat.model.stepper import is_headless
from sat.ops.quantized import QuantizedWeight, quantized_size
from sat.transformer_defaults import unwrapped_part


def explain(model: HookedModel) -> str:
    """Describe the model in sections: its mixins, hooks, module edits, parameter counts and fast paths."""
    leaves = {f" ({name})": getattr(model, name) for name in model.part_names} or {"": model}
    sections = {
        "Mixins": [f"{name}: {type(mixin).__name__}" for name, mixin in model.named_mixins().items()],
        **{f"Hooks{label}, outermost first": _hooks(leaf) for label, leaf in leaves.items()},
        "Module edits": _edits(model),
        "Parameters": ownership.summary(model).splitlines(),
        **{f"Fast paths{label}": _fast_paths(leaf, model) for label, leaf in leaves.items()},
    }
    lines = [_headline(model)]
    for title, body in sections.items():
        lines += ["", f"{title}:", *(f"  {line}" for line in body or ["none"])]
    return "\n".join(lines)


def _headline(model: HookedModel) -> str:
    config, ranks = model.config, model.transformer.parallel_group.size
    count = sum(ownership.unsharded_sizes(model).values()) + quantized_size(model)
    split = f", split over {ranks} ranks" if ranks > 1 else ""
    depth = " + ".join(str(leaf.config.num_layers) for leaf in model.leaf_models())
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
    inner = [_link(link, "wraps") for stage, link in chain.wrappers if stage <= Stage.POST_CACHE]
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
        if entry.journal.frozen:
            lines.append(f"{name} freezes {len(entry.journal.frozen)} parameter tensors")
    return lines


def _fast_paths(model: HookedModel, composite: HookedModel) -> list[str]:
    """List the fast paths of one model that has a transformer. `composite` is the model that it is part of."""
    lines = []
    if composite.predicts_tokens and model.predicts_tokens and not is_headless(model):
        lines += _language_model_paths(model)

    is_tuned = cpu.RULES.enabled and model.first_weight().is_cpu
    lines += _attention_paths(model, is_tuned)

    recomputed: list[int] = []
    for layers, is_recomputed in model.transformer.blocks(range(len(model.transformer.layers))):
        if is_recomputed:
            recomputed += layers
    lines.append(f"recomputed layers: {listing(recomputed, 24) or 'none'}")
    lines.append(f"linear layers: {native.describe()}; {cpu.describe()}" if is_tuned else "linear layers: torch")
    widths = Counter(module.bits for module in model.modules() if isinstance(module, QuantizedWeight))
    return lines + [f"quantised: {count} matrices in {bits} bits" for bits, count in widths.items()]


def _attention_paths(model: HookedModel, is_tuned: bool) -> list[str]:
    """Say what computes attention, which layers have another token mixer, and what such mixers say of their paths."""
    binding = model.mixin_stack.binding
    provider = binding.plan.chain("attention_fn").provider
    unfused = [name for name, mixin in model.mixins.items() if getattr(mixin, "needs_attention_scores", False)]
    if provider is not None:
        lines = [f"attention: by {provider.owner!r}"]
    elif unfused:
        lines = [f"attention: in blocks of queries, since SDPA cannot apply {listing(map(repr, unfused))}"]
    elif is_tuned:
        lines = ["attention: SDPA, and in blocks when it has dropout"]
    else:
        lines = ["attention: SDPA"]
    other_mixers: dict[str, list[int]] = {}
    notes = []
    for layer_id, layer in enumerate(model.transformer.layers):
        mixer = unwrapped_part(layer, "attention")
        if not getattr(mixer, "has_attention", True):
            other_mixers.setdefault(type(mixer).__name__, []).append(layer_id)
        if isinstance(mixer, TokenMixer):
            notes += mixer.describe_fast_paths(binding.table)
    lines += [f"{name} in place of attention: layers {listing(ids, 64)}" for name, ids in other_mixers.items()]
    return [*lines, *dict.fromkeys(notes)]


def _language_model_paths(model: HookedModel) -> list[str]:
    """List the fast paths of the loss and of generation."""
    paths = fast_paths.of(model)
    if paths.needs_all_positions:
        loss = f"LOST, holds the full logits: {paths.needs_all_positions}"
        prefill = f"LOST, projects every position: {paths.needs_all_positions}"
    else:
        loss = "fused with the head" if fast_paths.bare_projection(model) else "in chunks, through final_forward"
        prefill = "projects the last position only"
    if paths.cache_refusal:
        cache = f"LOST. {paths.cache_refusal}"
    elif paths.undeclared:
        cache = f"on, and verified by an uncached pass, for what is not declared cacheable: {listing(paths.undeclared)}"
    else:
        cache = "on"
    rows = f"computed, since {paths.needs_all_rows}" if paths.needs_all_rows else "skipped"
    return [f"loss: {loss}", f"prefill: {prefill}", f"KV cache: {cache}", f"finished rows and repeated prompts: {rows}"]
