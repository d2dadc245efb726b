"""Mend faults, for `--fix` and `--diff`. A plain check imports none of this.

Each cause proposes edits to the `code` at its fault. Their `splices` become changes of whole lines, and those go into
`drafts` of the user's files. The `search` has the drafts checked, and keeps the edits that have their `proof`.
"""
