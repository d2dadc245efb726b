"""Eq. 3 as a function."""

import attnspec


def noam(step, size, warmup):
    return size**-0.5 * min(step**-0.5, step * warmup**-1.5)


offer = attnspec.training(schedule=noam)
