"""A function that trains and decodes, as something that an adapter holds out."""

from collections.abc import Callable
from dataclasses import dataclass

from attnspec.parts.watched import Script
from attnspec.result import Options
from attnspec.subject import Offer, Place, Subject
from attnspec.watch.watcher import Watcher


@dataclass
class Watched(Offer):
    """It is run to its end, so it should take only a few steps."""

    function: Callable[[], object]

    def subject(self, options: Options) -> Subject:
        watcher = Watcher(steers=True)
        with watcher.watching():
            self.function()
        subject = watcher.subject()
        subject.parts.append(("script", Script(Place.of(self.function, "the loop"))))
        return subject
