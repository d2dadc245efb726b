"""attnref as a library with the tutorials' interface."""

import attnref
import attnspec

interface = attnspec.library(attnref, same_messages=True)
