"""Run the user's code so that it changes no file outside a scratch folder. Importing this does not import torch."""

from attnspec.confinement.refusals import may_be_refusal

__all__ = ["may_be_refusal"]
