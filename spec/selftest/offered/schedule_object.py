"""Eq. 3 as an object that counts its own steps, with the two phases written apart."""

import math

import attnspec


class Warmup:
    def __init__(self, width, ramp):
        self.peak, self.ramp, self.count = 1 / math.sqrt(width * ramp), ramp, 0

    def step(self):
        self.count += 1
        done = self.count / self.ramp
        self.rate = self.peak * (done if done < 1 else 1 / math.sqrt(done))


def rate_of_update(step, d_model, warmup):
    schedule = Warmup(d_model, warmup)
    for _ in range(step):
        schedule.step()
    return schedule.rate


offer = attnspec.training(schedule=rate_of_update)
