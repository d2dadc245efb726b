"""The earlier name of `components_of`."""

from attnspec.observe.components import components_of

inventory = components_of
