"""Finding this process's rank. No framework is imported: only those that the program uses are asked."""

import os
import sys

Place = tuple[int, int]


def _torch() -> Place | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _jax() -> Place | None:
    jax = sys.modules.get("jax")
    # Asking starts JAX's backend, after which the program could no longer set up its job. On TPU pods,
    # JAX needs no setting up, and a running backend is the sign.
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)
    if jax and (getattr(jax.distributed, "is_initialized", bool)() or backends()) and jax.process_count() > 1:
        return jax.process_index(), jax.process_count()
    return None


def _ray_train() -> Place | None:
    train = sys.modules.get("ray.train")
    try:
        context = train.get_context() if train else None
        place = (context.get_world_rank(), context.get_world_size()) if context else None
    except RuntimeError:  # Not inside a training worker.
        return None
    return None if place is None or None in place else place


def _variables(rank: str, world_size: str) -> Place | None:
    if not (os.getenv(rank) and os.getenv(world_size)):
        return None
    try:
        return int(os.environ[rank]), int(os.environ[world_size])
    except ValueError:
        values = f"{os.environ[rank]!r} and {os.environ[world_size]!r}"
        raise ValueError(f"{rank} and {world_size} must be integers, not {values}.") from None


def find() -> tuple[int, int, str]:
    """The rank, the world size, and where they came from."""
    sources = {
        "torch.distributed": _torch(),
        "JAX": _jax(),
        "Ray Train": _ray_train(),
        "RANK and WORLD_SIZE": _variables("RANK", "WORLD_SIZE"),
    }
    found = {source: place for source, place in sources.items() if place}
    # Only `srun` sets the step's size. It may have started one launcher per node, whose workers it does not count.
    slurm = _variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    if slurm is None and os.getenv("SLURM_STEP_ID", "").isdigit():
        slurm = _variables("SLURM_PROCID", "SLURM_NTASKS")
    launched = os.getenv("LOCAL_WORLD_SIZE") or "Ray Train" in found
    if slurm and not (found and (launched or slurm[1] == 1)):
        found["srun"] = slurm
    advice = "Pass the data-parallel rank yourself: distribute(rank, world_size)."
    if len(set(found.values())) > 1:
        claims = "; ".join(f"{source}: rank {rank} of {size}" for source, (rank, size) in found.items())
        raise ValueError(f"the sources of this process's rank disagree ({claims}). {advice}")
    if not found and os.getenv("WORLD_SIZE", "1") not in ("", "1"):
        raise ValueError(
            f"WORLD_SIZE is set, but RANK is not, so every process would read everything. {advice}"
        )
    source, (rank, world_size) = next(iter(found.items()), ("no launcher", (0, 1)))
    return rank, world_size, source
