"""Which of a Keras model's variables are averaged, and which of its optimizer's steps count."""

import keras
import numpy as np
import pytest

import ema_jax
from ema_jax.keras import Ema
from tests.keras_models import Counter, at, counting, counting_model, flat_average, loss
from tests.reference import float64_average

needs_multi_optimizer = pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="This Keras has no MultiOptimizer."
)


@pytest.mark.parametrize(
    "mask",
    [
        ema_jax.select(exclude="b/w"),
        {"a/w": True, "b/w": False},
        {"a": {"w": True}, "b": False},
        lambda weights: {path: path.startswith("a") for path in weights},
    ],
    ids=["select", "paths", "prefix", "function"],
)
def test_a_masked_variable_is_live(mask):
    model, ema = counting_model(names=("a", "b")), Ema(0.5, dynamic=False, mask=mask)
    history = model.fit(**counting(2, target=0.0), callbacks=[ema]).history
    assert history["val_loss"] == [(0.5 + 1) ** 2, (1.25 + 2) ** 2]
    assert ema.ema_weights == [1.25, 2]
    assert model.get_weights() == [1.25, 2]


class Pruned(Counter):
    def build(self, input_shape):
        super().build(input_shape)
        self.keep = self.add_weight(shape=(2,), initializer="ones", trainable=False, name="keep")


def test_a_pruning_mask_stays_binary(tmp_path):
    layer = Pruned()
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(1.0), loss)
    prune = at("on_epoch_end", lambda: layer.keep.assign([1.0, 0.0]))
    ema = Ema(0.5, dynamic=False, mask=ema_jax.select(exclude="*/keep"), prefix=tmp_path / "run")
    model.fit(**counting(2), callbacks=[prune, ema])
    model.load_weights(tmp_path / "run.ema.weights.h5")
    for average, keep in (ema.ema_weights, model.get_weights()):
        assert (average, list(keep)) == (1.25, [1, 0])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (ema_jax.select("c"), "'c' matches no leaf.*'a/w', 'b/w'"),
        ({"a": True}, "no bool for the leaf 'b/w'"),
        ({"a": True, "b": True, "c/w": False}, "`mask` has 'c/w'"),
    ],
)
def test_a_bad_mask_is_refused_before_any_step(mask, message):
    model = counting_model(names=("a", "b"))
    with pytest.raises(ValueError, match=message):
        model.fit(**counting(1), callbacks=[Ema(mask=mask)])
    assert model.get_weights() == [0, 0]


def test_variables_with_the_same_path_have_their_own_averages():
    parts = [counting_model(), counting_model(), counting_model(names=("other",))]
    inputs = keras.Input((1,))
    model = keras.Model(inputs, parts[0](inputs) + 2 * parts[1](inputs) + parts[2](inputs))
    model.compile(keras.optimizers.SGD(1.0), loss)
    assert [variable.path for variable in model.weights] == ["counter/w", "counter/w", "other/w"]
    ema = Ema(0.5, dynamic=False, mask=ema_jax.select("counter/w"))
    model.fit(**counting(2), callbacks=[ema])
    with ema.swapped():
        assert [part.get_weights() for part in parts] == [[1.25], [2.5], [2]]


def test_float8_scales_are_copied():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.layers[0].quantize("float8")
    model.compile(keras.optimizers.SGD(0.1), "mse")
    x = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)
    ema, history = Ema(0.9, dynamic=False), [model.get_weights()]
    record = at("on_train_batch_end", lambda: history.append(record.model.get_weights()))
    model.fit(x, x, batch_size=4, verbose=0, callbacks=[ema, record])

    assert sum(variable.overwrite_with_gradient for variable in model.weights) == 6
    for index, variable in enumerate(model.weights):
        first, *rest = (weights[index] for weights in history)
        averaged = float64_average(first, rest, [0.9] * 3)[-1]
        assert not np.allclose(averaged, rest[-1])
        if variable.overwrite_with_gradient:
            np.testing.assert_array_equal(ema.ema_weights[index], rest[-1])
        else:
            np.testing.assert_allclose(ema.ema_weights[index], averaged, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: layer.enable_lora(1), "'head/lora_kernel_a' was absent.*a new Ema"),
        (lambda layer: layer.quantize("int8"), r"'head/kernel' was float32 of shape \(1, 2\)"),
    ],
    ids=["lora", "int8"],
)
def test_an_error_names_the_variable_that_changed(change, message):
    inputs = keras.Input((1,))
    layer = keras.layers.Dense(2, name="head")
    ema = Ema()
    ema.set_model(keras.Model(inputs, layer(inputs)))
    assert len(ema.ema_weights) == 2
    change(layer)
    with pytest.raises(ValueError, match=message):
        _ = ema.ema_weights


def multi_optimizer(accumulate_a, accumulate_b):
    def sgd(accumulate):
        return keras.optimizers.SGD(1.0, gradient_accumulation_steps=accumulate)

    by_path = {"a/w": sgd(accumulate_a), "b/w": sgd(accumulate_b)}
    unused = sgd(None)
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(unused, by_path))


@needs_multi_optimizer
@pytest.mark.parametrize("scale_loss", [False, True])
def test_a_multi_optimizer_counts_real_steps(scale_loss):
    optimizer = multi_optimizer(4, 4)
    if scale_loss:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    model, ema = counting_model(optimizer, names=("a", "b")), Ema(0.5, dynamic=False)
    model.fit(**counting(4, steps=2), callbacks=[ema])  # The first epoch ends before any step.
    assert model.get_weights() == [2, 2]
    assert ema.ema_weights == [flat_average(2)] * 2


@needs_multi_optimizer
def test_a_multi_optimizer_counts_by_its_most_frequent_member():
    model, ema = counting_model(multi_optimizer(4, 2), names=("a", "b")), Ema(0.5, dynamic=False)
    model.fit(**counting(1, steps=8), callbacks=[ema])
    assert ema.ema_weights == [float64_average(0, [0, 1, 1, 2], [0.5] * 4)[-1], flat_average(4)]
