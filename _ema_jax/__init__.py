"""The part of ema_jax that works on files, and imports no JAX. Nothing in it is public.

It is a package of its own because `import ema_jax` loads JAX and Flax, which takes seconds.
"""

__version__ = "0.4.0"
