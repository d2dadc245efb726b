"""The order in which a program's definitions are run. `workers.large_targets` has a way to run several at once."""

from collections.abc import Callable, Iterator

from attnspec.bind.catalogue import Definition

Step = Callable[[Definition], None]
Test = Callable[[Definition], bool]


class Turns:
    """One at a time, in this process."""

    def next_of(self, waiting: list[Definition]) -> list[Definition]:
        return waiting[:1]

    def take(self, step: Step, definitions: list[Definition], needs_a_run: Test) -> Iterator[Definition]:
        """Do the step for each that still needs it when its turn comes. Gives each one after its turn."""
        for definition in definitions:
            if needs_a_run(definition):
                step(definition)
            yield definition
