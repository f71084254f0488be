"""Around the train step: early stopping, BatchNorm statistics and reports."""

from ema_jax._training._batch_stats import recompute_batch_stats
from ema_jax._training._keep_best import KeepBest, keep_best
from ema_jax._training._report import metrics, summary
