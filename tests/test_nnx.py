import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ema_jax
from ema_jax.nnx import Optimizer, ema_model
from tests.models import X
from tests.nnx_models import Model, sgd_ema, train_step, values
from tests.reference import float64_average, needs, warm_decays


@pytest.mark.parametrize(
    ("make", "wrt", "averaged", "options"),
    [
        (nnx.Optimizer, nnx.Param, nnx.Param, {}),
        (nnx.Optimizer, nnx.LoRAParam, nnx.LoRAParam, dict(compensated=True)),
        (nnx.Optimizer, nnx.Param, nnx.PathContains("first"), dict(mask=ema_jax.select("first"))),
        (Optimizer, nnx.Param, (nnx.Param, nnx.BatchStat), dict(skip_nonfinite=True)),
        (Optimizer, nnx.LoRAParam, (nnx.LoRAParam, nnx.BatchStat), {}),
    ],
)
def test_the_averaged_model(make, wrt, averaged, options):
    if "mask" in options:
        needs("flax", "0.12.7")
    model = Model()
    optimizer, history = make(model, sgd_ema(**options), wrt=wrt), [values(model, averaged)]
    for _ in range(4):
        train_step(model, optimizer)
        history.append(values(model, averaged))
    live, average = values(model), ema_model(model, optimizer)
    chex.assert_trees_all_equal(values(model), live)
    rest = nnx.All((nnx.Param, nnx.BatchStat), nnx.Not(averaged))
    chex.assert_trees_all_equal(values(average, rest), values(model, rest))

    train_step(model, optimizer)  # Donates both: the averaged model must not follow or die.
    if make is Optimizer:  # Its first update sees the statistics after a forward pass.
        history[0]["norm"] |= {key: history[1]["norm"][key] for key in ("mean", "var")}
    expected = jax.tree.map(
        lambda w, *ws: float64_average(w, ws, warm_decays(0.999, 4))[-1], *history
    )
    chex.assert_trees_all_close(values(average, averaged), expected, atol=1e-6)
    assert average.last.kernel is average.first.kernel
    assert type(average.last.lora.lora_a) is nnx.LoRAParam
    count = int(model.dropout.rngs.count[...])
    assert not np.array_equal(average(X), average(X))
    assert model.dropout.rngs.count[...] == count


def test_set_ema_and_a_named_average():
    tx = optax.named_chain(("sgd", optax.sgd(0.1)), ("a", ema_jax.ema()), ("b", ema_jax.ema(0.0)))
    model = Model()
    optimizer = Optimizer(model, tx, wrt=nnx.Param, ema_name="a")
    train_step(model, optimizer)
    weights = nnx.state(model, nnx.Param)
    assert ema_jax.metrics(optimizer.opt_state, weights, name="a")["ema/distance"] > 0
    with pytest.raises(ValueError, match="another average than 'b'.*nnx.clone.*recompute_batch"):
        ema_model(model, optimizer, name="b")
    copy = nnx.clone(model)
    nnx.update(copy, ema_jax.ema_params(optimizer.opt_state, weights, name="b"))
    chex.assert_trees_all_equal(values(copy, nnx.Param), values(model, nnx.Param))
    optimizer.set_ema(model, step=45)
    chex.assert_trees_all_equal(values(ema_model(model, optimizer)), values(model))
    train_step(model, optimizer)
    assert (
        ema_jax.metrics(optimizer.opt_state, nnx.state(model, nnx.Param), name="a")["ema/step"]
        == 46
    )


def test_a_bfloat16_teacher_inside_the_step_passes_no_gradient():
    needs("flax", "0.12.7")
    model = nnx.Linear(4, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    optimizer = Optimizer(model, sgd_ema(mask=ema_jax.select("kernel")), wrt=nnx.Param)
    grads = nnx.jit(nnx.grad(lambda m, o: ema_model(m, o)(X).sum()))(model, optimizer)
    assert not any(leaf.any() for leaf in jax.tree.leaves(grads))
    assert ema_model(model, optimizer).kernel.dtype == jnp.bfloat16


def test_recompute_batch_stats():
    model, before = Model(), values(Model())
    fresh = ema_jax.nnx.recompute_batch_stats(nnx.jit(Model.__call__), model, [X[:3], X[3:]])
    rows = np.asarray(model.first(X), np.float64)
    np.testing.assert_allclose(fresh.norm.mean[...], rows.mean(0), atol=1e-6)
    np.testing.assert_allclose(fresh.norm.var[...], rows.var(0), atol=1e-5)
    chex.assert_trees_all_equal(values(model), before)


def test_bad_input():
    model = Model()
    with pytest.raises(ValueError, match="misplaced"):
        Optimizer(model, optax.chain(ema_jax.ema(), optax.sgd(0.1)), wrt=nnx.Param)
    with pytest.raises(ValueError, match="no average"):
        ema_model(model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param))
    with pytest.raises(ValueError, match="training mode"):
        model.eval()
        ema_jax.nnx.recompute_batch_stats(Model.__call__, model, [X])


def test_sharing_copies_only_what_is_averaged():
    needs("flax", "0.12.7")
    model = Model()
    optimizer = nnx.Optimizer(model, sgd_ema(mask=ema_jax.select("*lora_a")), wrt=nnx.LoRAParam)
    train_step(model, optimizer)
    shared, copied = (ema_model(model, optimizer, share=share) for share in (True, False))
    chex.assert_trees_all_equal(nnx.state(shared), nnx.state(copied))

    def buffers(*nodes):
        arrays = jax.tree.leaves([nnx.state(x, nnx.Not(nnx.RngState)) for x in nodes])
        return {array.unsafe_buffer_pointer() for array in arrays}

    own = buffers(shared) - buffers(model, optimizer)
    assert own == {shared.last.lora.lora_a[...].unsafe_buffer_pointer()}
    assert buffers(copied).isdisjoint(buffers(model, optimizer))
    before = jax.tree.leaves(nnx.state(model))
    shared(X)  # Its statistics and its keys advance, and the live model's do not.
    chex.assert_trees_all_equal(jax.tree.leaves(nnx.state(model)), before)


@pytest.mark.parametrize(("make", "wrt"), [(Optimizer, nnx.Param), (nnx.Optimizer, nnx.LoRAParam)])
def test_export_and_resume(tmp_path, make, wrt):
    first, second = ((model, make(model, sgd_ema(), wrt=wrt)) for model in (Model(), Model()))
    for _ in range(2):
        train_step(*first)
    ema_jax.checkpoint.export(tmp_path / "run", first)
    exported = ema_jax.checkpoint.load(tmp_path / "run.ema.safetensors", nnx.state(first[0]))
    chex.assert_trees_all_equal(exported, nnx.state(ema_model(*first)))
    assert ema_jax.checkpoint.resume(tmp_path / "run", second) == second
    train_step(*first)
    train_step(*second)
    chex.assert_trees_all_equal(nnx.state(second), nnx.state(first), strict=True)


@pytest.mark.parametrize("make", [nnx.Optimizer, Optimizer])
@pytest.mark.parametrize(
    "kind", [dict(hijax=True), dict(ref=True), dict(hijax=True, ref=True)], ids=str
)
def test_mutable_variables(kind, make):
    needs("flax", "0.12.7")
    with nnx.var_defaults(**kind):
        model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    grads = nnx.State({"bias": nnx.Param(-jnp.ones(1)), "scale": nnx.Param(jnp.zeros(1))})
    tx = optax.chain(optax.sgd(1.0), ema_jax.ema(0.5, dynamic=False, compensated=True))
    optimizer = make(model, tx, wrt=nnx.Param)
    model.bias[...] += 4
    optimizer.update(model, grads)
    optimizer.update(model, grads)
    averaged = ema_model(model, optimizer)
    optimizer = ema_jax.nnx.migrate(model, optimizer, tx)
    optimizer.update(model, grads)
    averaged.mean[...] += 1
    assert (model.bias[0], averaged.bias[0], model.mean[0]) == (7, 5.25, 0)
    if len(kind) == 1:  # JAX cannot trace a variable that is both.
        assert jax.jit(lambda m, o: ema_model(m, o).bias[0])(model, optimizer) == 6.125
    assert type(averaged.bias) is type(model.bias)
    assert ema_model(model, optimizer).bias[0] == 6.125
    weights = nnx.state(model, nnx.Param)
    assert ema_jax.metrics(optimizer.opt_state, weights)["ema/distance"] == 0.875
    ema_jax.nnx.restart(model, optimizer, mask=ema_jax.select("bias"))
    assert ema_model(model, optimizer).bias[0] == 7
