"""How hooks combine, what they receive, and what is said when they cannot work."""

import pytest
import torch

from sat import BaseMixin, BaseModel, hook, non_conflict, post_cache, pre_cache, replacable
from sat.errors import HookConflictError, MixinError, SatWarning
from sat.hooks import HOOK_POINTS
from sat.mpu import split_tensor_along_last_dim
from sat.transformer_defaults import HOOKS_DEFAULT
from support import close, differ, ids, tiny, tiny_args


class Constant(BaseMixin):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def final_forward(self, hidden_states, **kw_args):
        return [self.value]


class Yielding(Constant):
    @replacable
    def final_forward(self, hidden_states, **kw_args):
        return [self.value]


class Prepend(Constant):
    @BaseMixin.non_conflict
    def final_forward(self, hidden_states, old_impl=None, **kw_args):
        return [self.value, *old_impl(hidden_states, **kw_args)]


def stacked(**mixins):
    model = tiny(BaseModel)
    for name, mixin in mixins.items():
        model.add_mixin(name, mixin)
    return model


def test_the_latest_wrapper_is_outermost_and_a_late_provider_slides_under():
    model = stacked(a=Prepend("a"), b=Prepend("b"))
    assert model.hook_origins == {"final_forward": "b -> a -> default"}
    model.add_mixin("c", Constant("c"))
    assert model(ids())[0] == ["b", "a", "c"]
    assert model.hook_origins == {"final_forward": "b -> a -> c"}
    model.del_mixin("a")
    assert model(ids())[0] == ["b", "c"]
    assert list(model.hooks) == list(model.collect_hooks_()) == ["final_forward"]


def test_a_conflict_names_both_owners_their_places_and_the_fixes():
    class Rival(BaseMixin):
        def final_forward(self, hidden_states, **kw_args):
            return []

    model = stacked(first=Constant(1), around=Prepend(0))
    with pytest.raises(HookConflictError) as caught:
        model.add_mixin("second", Rival())
    places = [f"test_hooks.py:{cls.final_forward.__code__.co_firstlineno}" for cls in (Constant, Rival)]
    for part in [
        "'first'",
        "'second'",
        "final_forward",
        *places,
        "around -> first",
        "@non_conflict",
        "replaces='first'",
    ]:
        assert part in str(caught.value)
    assert isinstance(caught.value, ValueError)
    assert list(model.mixins) == ["first", "around"] and model(ids())[0] == [0, 1]


def test_a_displaced_provider_comes_back():
    model = stacked(a=Yielding("a"))
    with pytest.warns(SatWarning, match="'b' takes over final_forward from 'a'"):
        model.add_mixin("b", Constant("b"))
    model.add_mixin("c", Constant("c"), replaces="b")
    assert model(ids())[0] == ["c"]
    model.del_mixin("c")
    assert model(ids())[0] == ["b"]
    model.del_mixin("b")
    assert model(ids())[0] == ["a"]


def test_deleting_the_middle_of_three_providers_keeps_the_last():
    model = stacked(a=Constant("a"))
    model.add_mixin("b", Constant("b"), replaces="a")
    model.add_mixin("c", Constant("c"), replaces="b")
    model.del_mixin("b")
    assert model(ids())[0] == ["c"]


def test_replacing_a_mixin_that_holds_nothing_is_refused():
    with pytest.raises(MixinError, match="provides none of the same hooks"):
        stacked(a=Prepend(1)).add_mixin("b", Constant(2), replaces="a")


def test_a_model_class_has_hooks_of_its_own():
    class Own(BaseModel):
        def final_forward(self, hidden_states, **kw_args):
            return ["own"]

    model = Own(tiny_args())
    model.add_mixin("a", Prepend("a"))
    assert model(ids())[0] == ["a", "own"] and model.hook_origins["final_forward"] == "a -> model"
    with pytest.raises(HookConflictError, match="replaces='model'"):
        model.add_mixin("b", Constant("b"))


def mixin_with(**methods):
    return type("Made", (BaseMixin,), methods)()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"mlp_forward": non_conflict(lambda self, x, **kw: x)}, "must take old_impl"),
        ({"mlp_forward": lambda self, x, old_impl, **kw: x}, "@non_conflict"),
        ({"mlp_forward": lambda self, x: x}, r"\*\*kw_args"),
        ({"layer_forward": lambda self, x, **kw: x}, "hidden_states, mask"),
        ({"layer_forward": non_conflict(lambda self, x, old_impl, **kw: x)}, "hidden_states, mask, old_impl"),
        ({"mlp_foward": non_conflict(lambda self, x, old_impl, **kw: x)}, "Did you mean 'mlp_forward'"),
        ({"mlp_forward": pre_cache(lambda self, x, old_impl, **kw: x)}, "only attention_fn"),
        ({"head_forward": non_conflict(lambda self, x, old_impl, **kw: x)}, "side by side"),
        ({"mlp_forward": 3}, "not a method"),
    ],
)
def test_a_hook_that_cannot_work_is_refused_when_added(methods, message):
    with pytest.raises(MixinError, match=message):
        tiny().add_mixin("bad", mixin_with(**methods))


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("atention_forward", "attention_forward"),
        ("attn_fn", "attention_fn"),
        ("mlp_fwd", "mlp_forward"),
        ("word_embeddings_forward", "word_embedding_forward"),
    ],
)
def test_a_near_miss_gets_a_suggestion(name, meant):
    with pytest.warns(SatWarning, match=f"Did you mean '{meant}'"):
        tiny().add_mixin("typo", mixin_with(**{name: lambda self, x, **kw: x}))


def test_helpers_and_older_methods_of_a_new_name_are_left_alone():
    class Older(BaseMixin):
        def forward(self, x):
            return x

        def head_forward(self, x):
            return self.mlp2_forward(x)

        def mlp2_forward(self, x):
            return x

    model = stacked(older=Older())
    assert model.hooks == {} and model(ids()).heads == {}
    with pytest.warns(SatWarning, match="@sat.hook"):
        model.add_mixin("new", mixin_with(head_forward=lambda self, x, **kw: x))


def test_each_point_gets_the_documented_arguments():
    seen = {}

    def spy(point):
        def wrapper(self, *args, old_impl, **kw_args):
            seen.setdefault(point, (len(args), set(kw_args) - {"known_masks", "layer_states"}))
            return old_impl(*args, **kw_args)

        return non_conflict(wrapper)

    model = tiny(is_decoder=True, num_experts=2)
    model.add_mixin("spy", mixin_with(**{point: spy(point) for point in HOOKS_DEFAULT}))
    model(ids(), encoder_outputs=torch.randn(2, 3, 32), labels=1, output_hidden_states=True)
    extra = {"encoder_outputs", "labels", "real_tokens", "document_ids"}
    layer = extra | {"layer_id", "position_ids", "key_positions", "output_this_layer", "output_cross_layer"}
    assert seen == {
        "position_ids_forward": (1, extra | {"input_ids"}),
        "word_embedding_forward": (1, extra | {"output_cross_layer"}),
        "position_embedding_forward": (1, extra | {"output_cross_layer"}),
        "embedding_forward": (1, extra | {"output_cross_layer", "position_ids"}),
        "layer_forward": (2, layer),
        "attention_forward": (2, layer),
        "attention_fn": (5, layer),
        "cross_attention_forward": (3, layer - {"encoder_outputs"}),
        "routing_forward": (1, layer),
        "mlp_forward": (1, layer | {"expert_id"}),
        "final_forward": (1, extra | {"parallel_output"}),
    }
    assert list(seen) == list(HOOK_POINTS)[:-1]


@pytest.mark.parametrize("recompute", [False, True])
def test_side_outputs_reach_the_caller_and_the_next_layer_only(recompute):
    class Handover(BaseMixin):
        @non_conflict
        def word_embedding_forward(self, input_ids, old_impl, output_cross_layer, gift, **kw_args):
            output_cross_layer.update(baton=gift, once=True)
            return old_impl(input_ids, **kw_args)

        def layer_forward(self, hidden_states, mask, **kw_args):
            kw_args["output_cross_layer"]["baton"] = kw_args["baton"] * 2
            kw_args["output_this_layer"].update(baton=kw_args["baton"] ** 2, once="once" in kw_args)
            return self.transformer.layers[kw_args["layer_id"]](hidden_states, mask, **kw_args), "ignored"

    model, gift = tiny(num_layers=3, checkpoint_activations=recompute), torch.tensor(1.0, requires_grad=True)
    model.add_mixin("relay", Handover())
    _, *layers = model(ids(), gift=gift)
    assert [(layer["baton"].item(), layer["once"]) for layer in layers] == [(1, True), (4, False), (16, False)]
    layers[-1]["baton"].backward()
    assert gift.grad == 32


class SatStyleAttention(BaseMixin):
    """Uses the attributes that mixins written for SwissArmyTransformer rely on."""

    def attention_forward(self, hidden_states, mask, **kw_args):
        attention = self.transformer.layers[kw_args["layer_id"]].attention
        attention_fn = (
            attention.hooks["attention_fn"] if "attention_fn" in attention.hooks else HOOKS_DEFAULT["attention_fn"]
        )
        parts = split_tensor_along_last_dim(attention.query_key_value(hidden_states), attention.stride)
        dropout_fn = attention.attention_dropout if self.training else None
        context = attention_fn(*map(attention._transpose_for_scores, parts), mask, dropout_fn, **kw_args)
        context = context.permute(0, 2, 1, 3).contiguous()
        return attention.output_dropout(
            attention.dense(context.view(*context.shape[:2], attention.hidden_size_per_partition))
        )

    def mlp_forward(self, hidden_states, **kw_args):
        return HOOKS_DEFAULT["mlp_forward"](self, hidden_states, **kw_args)


@pytest.mark.parametrize("groups", [0, 2])
def test_a_mixin_written_for_sat_gives_the_stock_result_and_is_cached(groups):
    model = tiny(num_multi_query_heads=groups)
    expected = model(ids())[0], model.generate(ids(), max_new_tokens=8)
    model.add_mixin("own", SatStyleAttention())
    close((model(ids())[0], model.generate(ids(), max_new_tokens=8)), expected)


def test_a_model_with_no_embedding_tables_takes_its_data_as_keywords():
    class Video(BaseMixin):
        def word_embedding_forward(self, input_ids, frames, **kw_args):
            return frames

        def position_embedding_forward(self, position_ids, **kw_args):
            return None

        def final_forward(self, logits, **kw_args):
            return logits

        def reinit(self, parent_model=None):
            del self.transformer.word_embeddings, self.transformer.position_embeddings

    model, one = tiny(BaseModel), torch.ones(1, 1)
    model.add_mixin("video", Video(), reinit=True)
    assert model(input_ids=one, position_ids=one, attention_mask=one, frames=torch.randn(3, 7, 32))[0].shape == (
        3,
        7,
        32,
    )
    assert not any("embeddings" in key for key in model.state_dict())


def test_a_borrowed_or_pruned_layer_runs_its_own_weights_under_a_wrapper():
    class Borrow(BaseMixin):
        def layer_forward(self, hidden_states, mask, **kw_args):
            return self.transformer.layers[0](hidden_states, mask, **kw_args)

    borrowed, pruned = tiny(), tiny(num_layers=3)
    borrowed.add_mixin("borrow", Borrow())
    del pruned.transformer.layers[1]
    for model in (borrowed, pruned):
        expected = model(ids())[0]
        model.add_mixin(
            "nothing", mixin_with(mlp_forward=non_conflict(lambda self, x, old_impl, **kw: old_impl(x, **kw)))
        )
        close(model(ids())[0], expected)


def test_side_heads_coexist_and_embedding_forward_follows_the_position_add():
    model = tiny()
    before = model(ids())[0]
    model.add_mixin("norm", mixin_with(head_forward=hook(lambda self, x, **kw: x.norm(dim=-1))))
    model.add_mixin(
        "pair", mixin_with(head_forward=hook(lambda self, x, **kw: {"low": x.amin(-1), "high": x.amax(-1)}))
    )
    output = model(ids())
    close(output[0], before)
    assert {name: value.shape for name, value in output.heads.items()} == dict.fromkeys(["norm", "low", "high"], (2, 9))
    model.add_mixin("cut", mixin_with(embedding_forward=hook(lambda self, x, **kw: x[:, :4])))
    close(model(ids())[0], before[:, :4])
    model.add_mixin("low", mixin_with(head_forward=hook(lambda self, x, **kw: x)))
    with pytest.raises(MixinError, match="side head 'low'"):
        model(ids())


def test_explain_shows_chains_the_cache_and_lost_fast_paths():
    def through(self, *args, old_impl, **kw_args):
        return old_impl(*args, **kw_args)

    model = tiny()
    assert "loss: fused" in model.explain() and "LOST" not in model.explain()
    model.add_mixin(
        "early", mixin_with(attention_fn=pre_cache(lambda *a, old_impl, **k: through(*a, old_impl=old_impl, **k)))
    )
    model.add_mixin("late", mixin_with(attention_fn=post_cache(through)))
    model.add_mixin("list", Prepend(1))
    text = model.explain()
    assert "attention_fn: early -> late -> default" in text and "final_forward: list -> gpt2-final" in text
    assert text.index("early wraps") < text.index("(the KV cache)") < text.index("late wraps")
    assert "loss: LOST" in text and "'list' is not marked @tokenwise" in text and "test_hooks.py:" in text


def test_hooks_cannot_be_changed_behind_the_resolver():
    model = tiny()
    with pytest.raises(TypeError):
        model.hooks["mlp_forward"] = lambda x, **kw: x
    assert not differ(model(ids())[0], tiny()(ids())[0])
