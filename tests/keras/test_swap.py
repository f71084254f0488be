"""`swap_on_epoch`, and what is left in the model when `fit` ends or is interrupted."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras.callbacks import BackupAndRestore, EarlyStopping, ModelCheckpoint

import ema_jax
from ema_jax.keras import Ema
from tests.keras_models import Counter, at, counting, counting_model, flat_average, interrupt, w
from tests.reference import needs


def swapping(**options):
    return Ema(0.5, dynamic=False, swap_on_epoch=True, **options)


def patches(model):
    """The methods of the model and its optimizer that are overridden on the instance."""
    return [
        name
        for owner in (model, model.optimizer)
        for name in ("evaluate", "fit", "finalize_variable_values")
        if name in vars(owner)
    ]


def test_the_model_that_won_is_kept(tmp_path):
    model = counting_model()
    file = tmp_path / "best.keras"
    saver = ModelCheckpoint(file, save_best_only=True)
    callbacks = [swapping(), saver, EarlyStopping(restore_best_weights=True, patience=9)]
    history = model.fit(**counting(4, target=1.25), callbacks=callbacks).history
    assert history["loss"] == [0, -1, -2, -3]  # Training saw the raw weights.
    assert history["val_loss"] == [(flat_average(n) - 1.25) ** 2 for n in (1, 2, 3, 4)]
    assert w(model) == 1.25
    assert w(keras.saving.load_model(file, {"Counter": Counter}, compile=False)) == 1.25

    assert model.fit(**counting(1), callbacks=callbacks[:1]).history["loss"] == [-4]
    assert w(model) == flat_average(5)


@pytest.mark.parametrize("target", [None, 1.0])
def test_only_later_callbacks_see_the_average(target):
    model = counting_model()
    before, after = [], []
    callbacks = [
        at("on_epoch_end", lambda: before.append(w(model))),
        swapping(),
        at("on_epoch_end", lambda: after.append(w(model))),
        at("on_epoch_end", lambda: model.predict(np.ones((1, 1)), verbose=0)),  # It donates.
    ]
    model.fit(**counting(3, steps=2, target=target), callbacks=callbacks)
    assert before == [2, 4, 6]
    assert after == [flat_average(n) for n in (2, 4, 6)]
    assert w(model) == flat_average(6)


def test_a_callback_can_restore_the_best_as_it_stops_the_run():
    model = counting_model()

    def stop_at_the_third_epoch():
        if w(model) == flat_average(3):
            model.stop_training = True
            model.set_weights([np.float32(flat_average(2))])

    model.fit(**counting(9), callbacks=[swapping(), at("on_epoch_end", stop_at_the_third_epoch)])
    assert w(model) == flat_average(2)


@pytest.mark.parametrize("swap_again", [False, True])
def test_a_second_fit_with_a_new_callback_trains_the_raw_weights(swap_again):
    model = counting_model()
    model.fit(**counting(3), callbacks=[swapping()])
    ema = Ema(0.5, dynamic=False, swap_on_epoch=swap_again)
    assert model.fit(**counting(1), callbacks=[ema]).history["loss"] == [-3]
    assert ema.ema_weights == [3.5]
    assert w(model) == (3.5 if swap_again else 4)


def test_weights_that_are_set_between_fits_are_trained():
    model, ema = counting_model(), swapping()
    model.fit(**counting(2), callbacks=[ema])
    model.set_weights([np.float32(10)])
    with ema.swapped():
        assert w(model) == 1.25
    assert model.evaluate(np.ones((1, 1)), np.zeros((1, 1)), verbose=0, callbacks=[ema]) == 1.25**2
    assert model.fit(**counting(1), callbacks=[ema]).history["loss"] == [-10]
    assert w(model) == (1.25 + 11) / 2


def test_a_change_to_the_swapped_weights_is_refused():
    model = counting_model()
    reset = at("on_epoch_end", lambda: model.set_weights([np.float32(7)]))
    with pytest.raises(ValueError, match="would be lost.*before Ema"):
        model.fit(**counting(2), callbacks=[swapping(), reset])


def test_a_later_callback_may_change_a_variable_that_is_masked_out():
    model = counting_model(names=("a", "b"))
    reset = at("on_epoch_end", lambda: model.get_layer("b").w.assign(10.0))
    ema = swapping(mask=ema_jax.select("a"))
    assert model.fit(**counting(2), callbacks=[ema, reset]).history["loss"] == [0, -11]
    assert model.get_weights() == [1.25, 10]


@pytest.mark.parametrize("target", [None, 0.0])
@pytest.mark.parametrize("order", [1, -1])
def test_a_second_average_is_of_the_raw_weights(tmp_path, order, target):
    model = counting_model(names=("a", "b"))
    other = Ema(0.25, dynamic=False, prefix=tmp_path / "other", mask=ema_jax.select("a"))
    callbacks = [swapping(), other][::order]
    history = model.fit(**counting(3, target=target), callbacks=callbacks).history
    assert model.get_weights() == [flat_average(3)] * 2
    assert other.ema_weights == [flat_average(3, 0.25), 3]
    if target is not None:
        assert history["val_loss"][-1] == (2 * flat_average(3)) ** 2
    model.load_weights(tmp_path / "other.original.weights.h5")
    assert model.get_weights() == [3, 3]
    model.load_weights(tmp_path / "other.ema.weights.h5")
    assert model.get_weights() == [flat_average(3, 0.25), 3]
    assert patches(model) == []


@pytest.mark.parametrize("saved", ["original", "ema"])
def test_a_resumed_run_trains_the_raw_weights(tmp_path, saved):
    counting_model().fit(**counting(2), callbacks=[swapping(prefix=tmp_path / "run")])
    model = counting_model()
    model.optimizer.build(model.weights)
    model.load_weights(tmp_path / f"run.{saved}.weights.h5")
    history = model.fit(**counting(2), callbacks=[swapping(prefix=tmp_path / "run")]).history
    assert history["loss"] == [-2, -3]
    assert w(model) == flat_average(4)


@pytest.mark.parametrize("finished_epochs", [2, 4])
def test_backup_and_restore(tmp_path, finished_epochs):
    def callbacks():
        return [BackupAndRestore(tmp_path / "backup"), swapping(prefix=tmp_path / "run")]

    crash = at("on_epoch_end", interrupt(after=finished_epochs - 1))
    with pytest.raises(KeyboardInterrupt):
        counting_model().fit(**counting(4), callbacks=[*callbacks(), crash])
    model = counting_model()
    history = model.fit(**counting(4), callbacks=callbacks()).history
    assert history.get("loss", []) == [-n for n in range(finished_epochs, 4)]
    assert w(model) == flat_average(4)


def test_what_cannot_be_combined_with_a_swap():
    model = counting_model()
    with pytest.raises(ValueError, match="List BackupAndRestore before Ema"):
        model.fit(
            **counting(1),
            callbacks=[Ema(swap_on_epoch=True, prefix="run"), BackupAndRestore("backup")],
        )
    with pytest.raises(ValueError, match="Two Ema callbacks have swap_on_epoch"):
        model.fit(**counting(1), callbacks=[swapping(), swapping()])
    assert w(model) == 0
    assert patches(model) == []

    own_average = keras.optimizers.SGD(use_ema=True)
    for optimizer in (own_average, keras.optimizers.LossScaleOptimizer(own_average)):
        with pytest.raises(ValueError, match="use_ema=True"):
            counting_model(optimizer).fit(**counting(1), callbacks=[swapping()])


def test_a_backup_needs_the_average_of_the_same_epoch():
    for callbacks, message in [
        ([BackupAndRestore("backup"), Ema()], "prefix="),
        ([BackupAndRestore("backup", save_freq=1), Ema(prefix="run")], "save_freq='epoch'"),
    ]:
        with pytest.raises(ValueError, match=message):
            counting_model().fit(**counting(1), callbacks=callbacks)

    def fit(*more):
        model = counting_model()
        callbacks = [BackupAndRestore("backup"), Ema(0.5, dynamic=False, prefix="run"), *more]
        model.fit(**counting(4, target=0.0), callbacks=callbacks)
        return model

    with pytest.raises(KeyboardInterrupt):
        fit(at("on_epoch_begin", interrupt(after=2)))
    assert w(fit()) == flat_average(4)


@pytest.mark.parametrize("how", [{"validation_split": 0.5}, counting(1, target=0.0)])
def test_by_default_fit_keeps_the_average_that_it_validated(how):
    model = counting_model()
    saver = ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True)
    callbacks = [Ema(0.5, dynamic=False), Ema(0.9), saver]
    steps = 2 if "validation_split" in how else 1
    model.fit(**how | counting(3, steps), callbacks=callbacks)
    assert w(model) == flat_average(3)
    model.load_weights("best.weights.h5")
    assert w(model) == flat_average(3 if "validation_split" in how else 1)


def test_a_fit_that_validates_nothing_keeps_the_raw_weights():
    model = counting_model()
    model.fit(**counting(3), callbacks=[Ema(0.5, dynamic=False)])
    assert w(model) == 3


def test_keeping_the_best_before_the_swap_is_refused(tmp_path):
    keepers = [
        EarlyStopping(restore_best_weights=True),
        ModelCheckpoint(tmp_path / "m.weights.h5", save_best_only=True, save_weights_only=True),
        ModelCheckpoint(tmp_path / "{val_loss}.keras"),
    ]
    model = counting_model()
    for keeper in keepers:
        with pytest.raises(ValueError, match=f"list {type(keeper).__name__} after Ema"):
            model.fit(**counting(1, target=1.0), callbacks=[keeper, Ema()])
    every_epoch = ModelCheckpoint(tmp_path / "m.weights.h5", save_weights_only=True)
    model.fit(**counting(1, target=1.0), callbacks=[every_epoch, EarlyStopping(), swapping()])


def test_keeping_the_best_in_orbax_before_the_swap_is_refused(tmp_path):
    needs("keras", "3.14")
    keeper = keras.callbacks.OrbaxCheckpoint(tmp_path, save_best_only=True)
    with pytest.raises(ValueError, match="list OrbaxCheckpoint after Ema"):
        counting_model().fit(**counting(1, target=1.0), callbacks=[keeper, swapping()])


@pytest.mark.parametrize("swap_on_epoch", [False, True])
@pytest.mark.parametrize(
    "hook",
    ["on_epoch_begin", "on_train_batch_end", "on_test_begin", "on_test_batch_end", "on_epoch_end"],
)
def test_an_interrupted_fit_leaves_no_patch_and_goes_on(hook, swap_on_epoch):
    model = counting_model()
    emas = [Ema(0.5, dynamic=False, swap_on_epoch=swap_on_epoch), Ema()]
    with pytest.raises(KeyboardInterrupt):
        model.fit(**counting(3, target=1.0), callbacks=[*emas, at(hook, interrupt(after=1))])
    steps = 1 if hook == "on_epoch_begin" else 2
    holds_average = swap_on_epoch and hook == "on_epoch_end"
    assert w(model) == (flat_average(steps) if holds_average else steps)
    assert patches(model) == []

    assert emas[0].ema_weights == [flat_average(steps)]
    assert model.fit(**counting(1, target=1.0), callbacks=emas).history["loss"] == [-steps]
    assert emas[0].ema_weights == [flat_average(steps + 1)]
    assert patches(model) == []


def test_an_error_in_the_first_step_is_not_hidden():
    model = counting_model()

    def broken_step(state, data):
        raise ZeroDivisionError

    model.train_step = broken_step
    with pytest.raises(ZeroDivisionError):
        model.fit(**counting(1), callbacks=[swapping()])
    assert patches(model) == []


def test_a_patch_of_the_users_own_is_called_and_kept():
    model, calls = counting_model(), []
    model.optimizer.finalize_variable_values = patch = lambda variables: calls.append(w(model))
    model.fit(**counting(2), callbacks=[Ema(), Ema()])
    assert calls == [2]
    assert model.optimizer.finalize_variable_values is patch


def test_a_custom_loop():
    model = counting_model()
    x = np.ones((1, 1))
    model.optimizer.build(model.weights)
    callbacks = keras.callbacks.CallbackList([swapping()], model=model)
    callbacks.on_train_begin()
    for epoch in range(3):
        callbacks.on_epoch_begin(epoch)
        callbacks.on_train_batch_begin(0)
        model.train_on_batch(x, -x)
        callbacks.on_epoch_end(epoch)
    callbacks.on_train_end()
    assert w(model) == flat_average(3)
    assert patches(model) == []


def test_fit_recovers_from_an_interrupted_evaluate():
    model, ema = counting_model(), Ema(0.5, dynamic=False)
    model.fit(**counting(2), callbacks=[ema])
    x = np.ones((1, 1))
    with pytest.raises(KeyboardInterrupt):
        model.evaluate(x, x, verbose=0, callbacks=[ema, at("on_test_begin", interrupt())])
    with pytest.warns(UserWarning, match="`evaluate` was interrupted"):
        assert model.fit(**counting(1), callbacks=[ema]).history["loss"] == [-2]


def test_the_raw_weights_do_not_keep_the_model_alive():
    model = counting_model()
    model.fit(**counting(1), callbacks=[swapping()])
    reference = weakref.ref(model)
    del model
    keras.backend.clear_session()
    gc.collect()
    assert reference() is None
