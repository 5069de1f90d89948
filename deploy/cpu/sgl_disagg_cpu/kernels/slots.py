"""Access to a pool of per-request states, in which slot -1 marks a padding row of the batch."""

from torch import Tensor


def read_slots(pool: Tensor, slots: Tensor) -> Tensor:
    return pool[slots.long().clamp(min=0)].float()


def write_slots(pool: Tensor, slots: Tensor, states: Tensor) -> None:
    real = slots >= 0
    pool[slots[real].long()] = states[real].to(pool.dtype)
