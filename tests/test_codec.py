import json
from decimal import Decimal
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from upside import UsageError
from upside.core.actions import ActionCodec
from upside.core.codec import Codec
from upside.core.observations import ObservationCodec, as_number
from upside.core.protocols import Perception
from upside.core.spaces import from_json, lies_within, to_json
from upside.envs.info_metrics import InfoMetrics

shapes = st.sampled_from([(), (1,), (3,), (2, 2)])
float_bounds = st.sampled_from(
    [
        (-1, 1),
        (0.1, 0.3),
        (1e6, 1e6 + 3),
        (-np.inf, np.inf),
        (5, np.inf),
        (-np.inf, -2),
        (2, 2),
        (-3e38, 3e38),
    ]
)
whole_bounds = st.sampled_from(
    [
        (0, 1, bool),
        (-3, 4, np.int8),
        (0, 255, np.uint8),
        (-(2**62), 2**62, np.int64),
        (0, 2**31 - 1, np.int32),
    ]
)
plain = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-5, 5)),
    st.just(spaces.Discrete(100, start=-100, dtype=np.int8)),
    st.just(spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[0, -1], [7, 2]], dtype=np.int32)),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    st.builds(
        lambda b, s, d: spaces.Box(*b, s, d),
        float_bounds,
        shapes,
        st.sampled_from([np.float32, np.float64]),
    ),
    st.builds(lambda b, s: spaces.Box(b[0], b[1], s, b[2]), whole_bounds, shapes),
)
nested = st.recursive(
    plain,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(
            lambda children: spaces.Dict(list(children.items()))
        )
    ),
    max_leaves=5,
)


@given(nested, st.sampled_from([0.0, 1.0, 50.0, 1e30]))
def test_every_decoded_action_is_in_its_space(space, reach):
    codec, rng = ActionCodec(space), np.random.default_rng(0)
    encoded = np.stack(
        [codec.sample(np.ones(sum(codec.discrete_sizes), bool), rng) for _ in range(5)]
    )
    encoded[:, len(codec.discrete_sizes) :] *= reach
    assert all(space.contains(action) for action in codec.members(encoded))


def types_of(value):
    if isinstance(value, dict):
        return [(key, types_of(item)) for key, item in value.items()]
    if isinstance(value, tuple):
        return tuple(map(types_of, value))
    return type(value), value.dtype, value.shape


@given(nested)
@pytest.mark.filterwarnings("ignore:overflow")
def test_actions_have_the_types_and_key_order_of_a_sample_even_after_loading(space):
    codec = ActionCodec(from_json(to_json(space)))
    (action,) = codec.members(np.zeros((1, len(codec.discrete_sizes + codec.bounded)), np.float32))
    assert types_of(action) == types_of(space.sample())


def test_key_order_does_not_make_spaces_differ():
    a, b = ("a", spaces.Discrete(2)), ("b", spaces.Discrete(3))
    assert lies_within(spaces.Dict([a, b]), spaces.Dict([b, a]))
    assert not lies_within(spaces.Dict([a, b]), spaces.Dict([a, ("b", spaces.Discrete(4))]))


class Series:
    """Converts to an array as a row of a pandas table does."""

    def __init__(self, *values):
        self.values = np.array(values, object)
        self.shape, self.dtype, self.item = self.values.shape, self.values.dtype, self.values.item

    def __array__(self, dtype=None, copy=None):
        return self.values


DAY = np.timedelta64(1, "D")
NUMBERS = [Decimal("1.5"), Fraction(3, 2), np.float16(1.5), np.array([[1.5]]), Series(1.5)]
NUMBERS += [np.array([Decimal("1.5")])]
OTHERS = [None, "1.5", b"1", np.str_("1"), 1j, 10**400, Decimal("sNaN"), object(), {1}, [[1], []]]
OTHERS += [DAY, np.array([DAY]), np.timedelta64(1, "ns"), np.datetime64(1, "ns"), np.ones(2)]
OTHERS += [np.array([DAY], object), np.array([None]), np.array(["1"], object), np.float32]


def test_any_real_number_is_read_and_nothing_else():
    assert [as_number(x) for x in [*NUMBERS, [1.5], jnp.array(1.5)]] == [1.5] * (len(NUMBERS) + 2)
    assert [as_number(x) for x in (True, np.False_, 2**70)] == [1, 0, 2.0**70]
    assert [as_number(x) for x in OTHERS] == [None] * len(OTHERS)


def test_info_gives_its_numbers_and_never_an_error():
    deep = {"bottom": 1}
    for _ in range(2000):
        deep = {"in": deep}
    info = {"numbers": dict(enumerate(NUMBERS)), "others": dict(enumerate(OTHERS)), "deep": deep}
    info["self"] = info["self again"] = info
    metrics = InfoMetrics()
    metrics.add(info)
    metrics.add(info)
    sums = {name: value for name, value in metrics.summary().items() if name.endswith("/sum")}
    assert sums == {f"numbers.{i}/sum": 3 for i in range(len(NUMBERS))}


@pytest.mark.parametrize("row", [list, lambda v: np.array(v, object), lambda v: Series(*v)])
def test_an_observation_may_hold_any_real_numbers(row):
    codec = ObservationCodec(spaces.Box(0, 9, (3,)), Perception())
    assert codec.encode(row([Decimal("0.5"), Fraction(1, 4), True]))[0].tolist() == [0.5, 0.25, 1]
    for other in ("2", None, np.datetime64("2020")):
        with pytest.raises(UsageError, match="observation that is not numeric"):
            codec.encode(row([1.0, 2.0, other]))


@given(nested)
def test_spaces_survive_strict_json(space):
    assert from_json(json.loads(json.dumps(to_json(space), allow_nan=False))) == space


@given(nested)
def test_an_encoded_observation_has_the_size_that_the_spec_gives(space):
    codec = Codec(space, spaces.Discrete(2))
    (observation,) = ActionCodec(space).members(np.zeros((1, Codec(space, space).spec.action_size)))
    assert codec.observations.encode(observation)[0].shape == (codec.spec.vector_size,)


def test_a_whole_number_box_gives_each_value_an_equal_share():
    encoded = np.linspace(-1, 1, 3000)[:, None]
    values = ActionCodec(spaces.Box(10, 12, (1,), int)).decode(encoded)
    assert np.bincount(values[:, 0] - 10).tolist() == [1000] * 3


def test_dicts_are_read_by_key():
    box = spaces.Box(0, 9, (1,))
    one, other = (
        ObservationCodec(spaces.Dict([(k, box) for k in keys]), Perception())
        for keys in ("ab", "ba")
    )
    assert (
        one.encode({"b": [2], "a": [1]})[0].tolist()
        == other.encode({"a": [1], "b": [2]})[0].tolist()
        == [1, 2]
    )


@pytest.mark.parametrize(
    ("space", "mask", "flags"),
    [
        (spaces.Discrete(3), [1, 0, 1], [1, 0, 1]),
        (spaces.Discrete(3), (True, False, True), [1, 0, 1]),
        (spaces.MultiDiscrete([2, 3]), np.array([1, 0, 0, 1, 1]), [1, 0, 0, 1, 1]),
        (spaces.MultiDiscrete([2, 3]), (np.array([1, 0]), np.array([0, 1, 1])), [1, 0, 0, 1, 1]),
        (spaces.MultiBinary(3), np.array([0, 1, 2], np.int8), [1, 0, 0, 1, 1, 1]),
        (spaces.MultiBinary(2), np.array([True, False]), [1, 1, 1, 0]),
        (spaces.MultiBinary(2), np.array([True, False], object), [1, 1, 1, 0]),
        (spaces.Dict(b=spaces.Discrete(2), a=spaces.Discrete(2)), {"b": [0, 1]}, [1, 1, 0, 1]),
        (spaces.Tuple([spaces.Box(0, 1), spaces.Discrete(2)]), (None, [0, 1]), [0, 1]),
        (spaces.Tuple([spaces.Box(0, 1), spaces.Discrete(2)]), np.array([0, 1]), [0, 1]),
    ],
)
def test_masks_in_each_customary_form(space, mask, flags):
    assert ActionCodec(space).encode_mask(mask).tolist() == flags


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("xp", [np, jnp])
def test_images_become_grey_and_smaller_by_averaging(order, xp):
    image = np.zeros((8, 12, 3), np.uint8)
    image[:4, :3, 1] = 200
    image = image.transpose(order)
    space = spaces.Box(0, 255, image.shape, np.uint8)
    _, (small,) = ObservationCodec(space, Perception(grayscale=True, resize=(2, 2))).encode(
        image, xp
    )
    assert small.dtype == np.uint8
    assert small[..., 0].tolist() == [[round(200 * 0.587 / 2), 0], [0, 0]]


@pytest.mark.parametrize(
    ("space", "images"),
    [
        (spaces.Box(0, 255, (84, 84), np.uint8), ((84, 84, 1),)),
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), ((84, 84, 4),)),
        (spaces.Box(0, 255, (4, 30, 40, 3), np.uint8), ((30, 40, 12),)),
        (spaces.Box(0, 255, (10, 10, 16), np.uint8), ((10, 10, 16),)),
        (spaces.Box(0, 1, (3, 32, 32)), ((32, 32, 3),)),
        (spaces.Box(0, 1, (32, 32)), ()),
        (spaces.Box(0, 255, (128,), np.uint8), ()),
    ],
)
def test_which_spaces_are_images(space, images):
    assert Codec(space, spaces.Discrete(2)).spec.images == images


@pytest.mark.parametrize(
    "odd", [spaces.Text(3), spaces.Sequence(spaces.Discrete(2)), spaces.OneOf([spaces.Discrete(2)])]
)
def test_other_spaces_are_refused_by_name(odd):
    with pytest.raises(
        UsageError, match=rf"observation\['x'\] is a {type(odd).__name__}.*drop_keys=x"
    ):
        ObservationCodec(spaces.Dict(x=odd), Perception())


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(3), [1, 0]),
        (spaces.Discrete(2), ["1", "0"]),
        (spaces.Discrete(3), [0, -np.inf, 0]),
        (spaces.Dict(gear=spaces.Discrete(2)), {"gaer": [1, 0]}),
    ],
)
def test_a_mask_that_would_be_misread_is_refused(space, mask):
    with pytest.raises(UsageError, match="action mask"):
        ActionCodec(space).encode_mask(mask)


@given(
    st.lists(st.lists(st.booleans(), min_size=1, max_size=3), min_size=1, max_size=3), st.booleans()
)
def test_a_component_with_no_legal_value_takes_its_first(components, with_box):
    space = spaces.MultiDiscrete(list(map(len, components)))
    codec = ActionCodec(spaces.Tuple([space, spaces.Box(0, 1)]) if with_box else space)
    flags, empty = codec.playable(np.concatenate(components))
    assert empty == (not with_box and not any(map(any, components)))
    expected = [part if any(part) else [True, *part[1:]] for part in components]
    assert flags.tolist() == (np.concatenate(expected) | empty).tolist()


def test_the_mask_rule_is_the_same_in_jax():
    codec = ActionCodec(spaces.MultiDiscrete([2, 1, 3]))
    masks = (np.arange(64)[:, None] >> np.arange(6) & 1).astype(bool)
    flags, empty = jax.jit(jax.vmap(lambda mask: codec.playable(mask, jnp)))(masks)
    assert flags.tolist() == [codec.playable(mask)[0].tolist() for mask in masks]
    assert empty.tolist() == [True] + [False] * 63


def test_a_float_image_spans_the_bytes():
    codec = ObservationCodec(spaces.Box(-1, 1, (16, 16, 3)), Perception())
    _, (image,) = codec.encode(np.ones((16, 16, 1)) * [-1, 0, 1])
    assert image[0, 0].tolist() == [0, 128, 255]


@given(*[st.integers(5, 23)] * 2, *[st.integers(1, 30)] * 2)
def test_any_resize_is_the_mean_over_each_new_pixels_area(height, width, rows, columns):
    image = np.random.default_rng(0).integers(256, size=(height, width), dtype=np.uint8)
    space = spaces.Box(0, 255, image.shape, np.uint8)
    _, (scaled,) = ObservationCodec(space, Perception(resize=(rows, columns))).encode(image)
    fine = image.repeat(rows, 0).repeat(columns, 1).reshape(rows, height, columns, width)
    np.testing.assert_allclose(scaled[..., 0], fine.mean((1, 3)), atol=0.501)
