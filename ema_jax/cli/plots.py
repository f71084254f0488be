"""The images that commands draw."""

from ema_jax._files.storage.commits import replacing
from ema_jax._files.storage.locations import PathLike, location
from ema_jax._text import require


class Plot:
    """Make it before the work, since it refuses a missing extra and a type that is not drawn."""

    def __init__(self, path: PathLike, extra: str = "plot") -> None:
        self.path = location(path)
        self._figure = require("matplotlib.figure", extra).Figure((7, 4), layout="constrained")
        self._kind = self.path.suffix[1:].lower() or "png"
        if self._kind not in self._figure.canvas.get_supported_filetypes():
            raise ValueError(f"--plot cannot draw a .{self._kind} file. Use .png, .svg or .pdf.")
        self.axes = self._figure.subplots()

    def save(self) -> None:
        with replacing(self.path) as (draft,):
            self._figure.savefig(draft, dpi=120, format=self._kind)
