"""Opens a run's model apart from training, on whatever devices are here."""

from collections.abc import Sequence

import jax
from etils import epath

from ripo_jax.cluster import hardware, hosts, sharding
from ripo_jax.config import Config
from ripo_jax.models import weights
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.models.transformer import Transformer
from ripo_jax.planning.layout import architecture, compute_type
from ripo_jax.storage.hub import ModelFiles
from ripo_jax.training import checkpoints


class SavedModel:
    """Creating one loads no weights."""

    def __init__(self, config: Config, files: ModelFiles, devices: Sequence[jax.Device]) -> None:
        self.files = files
        self.arch = architecture(config, self.files.json("config.json", required=True))
        self.tokenizer = Tokenizer(self.files)
        machines = hardware.present(devices)
        self.dtype = compute_type(config, machines.chip)
        # The default mesh. A run's own was for its machines, which need not be these.
        shape = sharding.mesh_shape(len(devices), width=self.arch.embed, slices=machines.slices)
        self.mesh = sharding.make_mesh(devices, *shape)
        self.resident = weights.per_device(self.arch, self.mesh) * self.dtype.itemsize  # bytes on each device

    def load(self, run: epath.Path, step: int) -> Transformer:
        """The run's weights at a step. Those of step 0 are the model's own. Every host calls it."""
        arch = self.arch
        mesh = self.mesh
        original = not step or self.arch.lora_rank
        with hosts.together():
            saved = checkpoints.find(run, step) if step else None
            if original:
                weights.verify(self.files, arch)
        named = weights.load(self.files, arch, mesh, self.dtype).weights if original else {}
        if saved:  # one at a time, since each is verified in float32
            for name, like in weights.abstract(arch, mesh).trained().items():
                named[name] = saved.weight(name, like).astype(self.dtype)
        return Transformer(arch, weights.fresh(arch, mesh, jax.random.key(0)) | named)
