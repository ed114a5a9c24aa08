"""What a log is like, as far as that bears on how to learn from it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """Of the training rows. Of a large log, the last four come from a sample."""

    rows: int
    length: float  # of a row's episode, on average
    numbers: int  # in an observation
    terminates: bool  # whether any episode of the log does
    reward_mean: float
    reward_spread: float
    wait: float  # steps to the next termination or unusual reward, on average
    ending_share: float  # of the rows: those for which that is their episode's termination
    jitter: float  # of continuous actions from one step to the next, as a share of their range
    repeated_share: float  # of the rows: those whose very observation is seen many times

    @property
    def is_one_step(self) -> bool:
        return self.length <= 1

    @property
    def is_jittery(self) -> bool:
        """Whether very different actions follow one another, so that the log has tried most."""
        return self.jitter > 0.15

    @property
    def is_far_sighted(self) -> bool:
        """Whether rewards come later than the usual discount of 0.99 looks ahead."""
        return self.wait > 100
